import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]

_SCRIPT = """
import sys
sys.modules["torch"] = None
import ipucompiler, popart, pva
from ipusim.cli import main
assert ipucompiler.__file__.startswith(sys.argv.pop(1))
main()
"""


def test_the_wheel_runs_outside_the_checkout_and_without_torch(tmp_path):
    def python(*words, **settings):
        return subprocess.run(
            [sys.executable, *words], cwd=tmp_path, capture_output=True, text=True, check=True, **settings
        )

    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, *tmp_path.glob("*.whl"))
    assert not {"compiler", "simulator", "frontends", "configs"} & {path.name for path in site.iterdir()}
    done = python(
        "-c", _SCRIPT, site, "run", "resnet50", "--html", "r.html", env=os.environ | {"PYTHONPATH": str(site)}
    )
    assert ": fits" in done.stdout
