"""Damaged input gives a result or an `ipusim.Error`: no other exception, no hang and no runaway memory.

For a longer search, `PYTHONPATH=tests python tests/test_fuzz.py model_structure 1000 9000` tries that range of seeds.
"""

import contextlib
import math
import multiprocessing
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
import tomli_w

import ipusim
from command_line import ipusim_command
from ipusim.cli.alternatives import varied
from ipusim.cli.flags import CompileFlags
from ipusim.studies.sweep import Sweep
from mutations import mutate_model, mutated_bytes, mutated_table, mutated_text, pick
from onnx_ops.test_conformance import as_array, cases
from random_graphs import RandomGraph

CPU_SECONDS = 10
FURTHER_BYTES = 2 * 2**30
COMPUTED_ELEMENTS = 10**5


def write_toml(rng, path, table):
    how = rng.random()
    for _ in range(pick(rng, [1, 1, 2]) if how < 0.8 else 0):
        mutated_table(rng, table)
    text = tomli_w.dumps(table)
    damaged = text if how < 0.8 else mutated_text(rng, text)
    Path(path).write_bytes(damaged.encode() if how < 0.9 else mutated_bytes(rng, text.encode()))


def command(*words):
    done = ipusim_command(*words)
    assert done.status in (0, 2, 3)
    assert done.err.count("\n") == (done.status == 2)
    assert all(char.isprintable() or char == "\n" for char in done.out + done.err)
    if done.status == 2:
        raise ipusim.Error(done.err)


def device_file(rng):
    figures = ipusim.Device.load("c600", tiles_per_ipu=6, num_ipus=2).model_dump(mode="json", exclude_none=True)
    write_toml(rng, "device.toml", figures | pick(rng, [{}, {"extends": "m2000", "format_version": 1}]))
    command("devices", "device.toml")
    flags = pick(rng, ["", "--precision fp16", "--precision fp8", "--phased", "--pipeline --iterations 4"])
    command("run", "mlp", "--device", "device.toml", *flags.split())


def settings_file(rng):
    options = {"memory_proportion": {"default": 0.5, "fc1.matmul": 0.2}, "dims": {"batch": 4}, "partials": "half"}
    options |= pick(
        rng,
        [
            {"precision": "fp16", "seed": 3, "stochastic_rounding": True, "host_io": False, "io_tiles": 1},
            {"pipeline": True, "iterations": 4, "cuts": ["fc1.matmul"], "sharding": "auto", "prefetch": False},
            {"train": "adam", "accumulate": 2, "recompute": True, "replicas": 2},
            {"shapes": {"x": [4, 784]}, "outputs": ["logits"], "variables": ["logits.bias"], "phased": True},
            {"disable_passes": ["in_place"], "variables": ["logits.bias"], "updates": {"logits.bias": "logits.bias"}},
        ],
    )
    figures = {"tiles_per_ipu": 6, "num_ipus": 2, "exchange": {"sync_cycles": 9}}
    write_toml(rng, "settings.toml", {"format_version": 1, "device": "bow", "figures": figures, "options": options})
    command("run", "mlp", "--settings", "settings.toml")


def sweep_range(rng):
    flag, text = pick(
        rng,
        [
            ("memory_proportion", "0.1:0.9:0.2"),
            ("memory_proportion", "fc1.matmul=0.1,0.5:0.7:0.1"),
            ("dim", "batch=1:8:2,16"),
            ("shape", "x=1:4,784"),
            ("set_", "clock_hz=1e9:2e9:5e8"),
        ],
    )
    assert Sweep("mlp", varied(CompileFlags(**{flag: [mutated_text(rng, text)]}), None)).points


def measurements_file(rng):
    text = pick(
        rng,
        [
            "set,device,tiles,m,k,n,dtype,amp,metric,value,unit\na,bow,8,64,32,16,fp16,0.3,throughput,0.5,TFLOP/s\n",
            "device;model;batch;clock_mhz;io;passes;metric;value;unit\ntiny;mlp;2;1330;host;fwd;time;0,5;ms\n",
            "device,field_h,field_w,kernel_h,kernel_w,stride,in_ch_per_group,out_ch_per_group,groups,metric,value\n"
            "tiny,8,8,3,3,1,4,4,2,cycles,5000\ntiny,8,8,3,3,2,4,4,1,fits,1\n",
        ],
    )
    Path("mine.csv").write_bytes(
        mutated_text(rng, text).encode() if rng.random() < 0.8 else mutated_bytes(rng, text.encode())
    )
    command("validate", "mine.csv")


@cache
def cases_by_op():
    """Ops with many tests are no likelier to be picked than the others."""
    groups = {}
    for case in cases():
        if "_expanded" not in case.name and all(x.type.HasField("tensor_type") for x in case.model.graph.input):
            groups.setdefault(case.model.graph.node[-1].op_type, []).append(case)
    return [groups[name] for name in sorted(groups)]


def sound_model(rng):
    """A random graph, or one of ONNX's node tests with some of its inputs as constants."""
    if rng.random() < 0.1:
        return RandomGraph(int(rng.integers(1000)), layers=3).model()
    case = pick(rng, pick(rng, cases_by_op()))
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for declared, value in list(zip(model.graph.input, case.data_sets[0][0], strict=False))[1:]:
        if rng.random() < 0.7:
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(as_array(value)), declared.name))
            model.graph.input.remove(declared)
    return model


def use_model(rng, model):
    executable = ipusim.compile(model, "tiny", **pick(rng, [{}] * 4 + [{"precision": "fp16"}, {"train": "sgd"}]))
    tensors = list(executable.inputs.values())
    with contextlib.suppress(ipusim.Error):
        assert str(executable.profile()) and math.isfinite(executable.profile().seconds)
        tensors += [tensor for op in executable.graph.all_ops() for tensor in (*op.inputs, *op.outputs)]
    if all(math.prod(size or 1 for size in tensor.shape) <= COMPUTED_ELEMENTS for tensor in tensors):
        feeds = {name: rng.integers(0, 3, x.shape).astype(x.host_dtype) for name, x in executable.inputs.items()}
        outputs = executable.run(feeds, tile_exact=rng.random() < 0.3)
        assert {name: x.shape for name, x in outputs.items()} == {
            name: x.shape for name, x in executable.outputs.items()
        }


def model_structure(rng):
    model = sound_model(rng)
    for _ in range(pick(rng, [1, 1, 2])):
        mutate_model(rng, model)
    use_model(rng, model)


def model_bytes(rng):
    use_model(rng, mutated_bytes(rng, sound_model(rng).SerializeToString()))


READERS = {
    device_file: 60,
    settings_file: 60,
    sweep_range: 100,
    measurements_file: 150,
    model_structure: 500,
    model_bytes: 600,
}


class OutOfTime(BaseException):
    pass


def out_of_time(*_):
    raise OutOfTime


def outcomes(reader, seeds):
    """For each seed, "result", "refused" or a traceback. The caps stay, so this needs a process of its own."""
    cases_by_op()
    most_bytes = psutil.Process().memory_info().vms + FURTHER_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (most_bytes, resource.getrlimit(resource.RLIMIT_AS)[1]))
    signal.signal(signal.SIGPROF, out_of_time)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for seed in seeds:
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
            try:
                reader(np.random.default_rng(seed))
                outcome = "result"
            except ipusim.Error:
                outcome = "refused"
            except (Exception, OutOfTime):
                outcome = f"{reader.__name__}, seed {seed}: {traceback.format_exc()}"
            signal.setitimer(signal.ITIMER_PROF, 0)
            yield outcome


def check(reader):
    found = list(outcomes(reader, range(READERS[reader])))
    assert set(found) == {"result", "refused"}, "\n".join(set(found))


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("reader", READERS)
def test_damaged_input_gives_a_result_or_an_error(reader):
    cases_by_op()
    child = multiprocessing.get_context("fork").Process(target=check, args=[reader])
    child.start()
    child.join()
    assert child.exitcode == 0


if __name__ == "__main__":
    for outcome in outcomes(globals()[sys.argv[1]], range(int(sys.argv[2]), int(sys.argv[3]))):
        if outcome not in ("result", "refused"):
            print(outcome, flush=True)
