import re
import subprocess
import sys
from pathlib import Path

import pytest

from shiftdet.settings import flatten
from shiftdet.training.recipe_files import PRESETS, load_recipe, model_names

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
WITHOUT_PACKAGES = """
import runpy, sys
sys.modules.update(ray=None, mlflow=None, msgspec=None)
runpy.run_path("gpu.py", run_name="__main__")
"""


@pytest.mark.slow
def test_the_quick_mode_measures_everything_without_ray_mlflow_or_msgspec():
    command = [sys.executable, "-c", WITHOUT_PACKAGES, "--quick"]
    done = subprocess.run(command, cwd=BENCHMARKS, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    for row in ("daf", r"daf \+CAGrad", r"csda_fcos \+CAGrad", r"sfa \+CAGrad"):
        assert re.search(
            rf"^{row} +[\d.]+ +\d+% +[1-9]\d+ +\S+ +[\d.]+% +[\d.]+$", done.stdout, re.M
        )
    assert "times as fast as the peer" in done.stdout
    assert done.stdout.count("agrees") == len(model_names())


@pytest.mark.parametrize("preset", PRESETS)
def test_the_benchmarks_read_recipes_as_the_package_does(preset, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from harness import recipe_of

    for name in model_names():
        keys = flatten(load_recipe(name, preset).to_dict())
        random = {key: False for key in keys if key.endswith(".pretrained")}
        assert recipe_of(name, preset, {}) == load_recipe(name, preset, random)
