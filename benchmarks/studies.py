"""A sweep against one ZigZag run, and `tune` against one profile. Every time is a whole process."""

import argparse
import sys

from timing import measure
from zigzag import time_zigzag

SWEEP = "sweep resnet50 --memory-proportion 0.1:0.9:0.1 --dim batch=1,2,3,4,6,8,12,16,24,32,48,64"
SWEEP_GOAL, TUNE_GOAL = 0.25, 20
TUNED = [
    "mlp --dim batch=4096",
    "resnet18 --dim batch=64",
    "resnet50",
    "resnet50 --dim batch=80",
    "resnet50 --dim batch=96",
    "resnet50 --dim batch=8 --precision fp16 --train sgd",
    "bert-base --dim batch=16",
    "bert-large --precision fp16 --dim batch=4",
    "bert-large --num-ipus 4 --pipeline --iterations 16 --dim batch=8",
]


def seconds(command: str) -> float:
    return measure(sys.executable, "-m", "ipusim", *command.split()).seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-zigzag", action="store_true", help="leave out the comparison, which installs ZigZag")
    with_zigzag = not parser.parse_args().no_zigzag

    swept = seconds(SWEEP)
    print(f"ipusim {SWEEP}\n  {swept:.1f} s on all cores, {seconds(f'{SWEEP} --workers 1'):.1f} s on one")
    if with_zigzag:
        peer = time_zigzag().whole_process
        print(f"  {swept / peer:.2f} of one ZigZag run of {peer:.1f} s (goal: at most {SWEEP_GOAL})")
    print(f"\n{'profile s':>9} {'tune s':>7} {'ratio':>6}  (goal: at most {TUNE_GOAL})")
    for model in TUNED:
        profiled, tuned = seconds(f"run {model}"), seconds(f"tune {model}")
        print(f"{profiled:9.2f} {tuned:7.2f} {tuned / profiled:6.1f}  {model}", flush=True)


if __name__ == "__main__":
    main()
