import copy
import json
import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from shiftdet.experiments.launch import cluster

ROOT = Path(__file__).parents[2]
PYTHON = f"python{(ROOT / '.python-version').read_text().strip()}"


def test_the_cluster_files_pass_rays_schema_and_share_their_setup():
    aws, lab = (
        yaml.safe_load((ROOT / name).read_text()) for name in ("cluster.yaml", "cluster-lab.yaml")
    )
    for config in (aws, lab):
        validate_config(prepare_config(copy.deepcopy(config)))
    assert aws["file_mounts"] == lab["file_mounts"]
    packaged = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"][
        "package-dir"
    ]
    assert {Path(folder).parts[0] for folder in packaged.values()} <= set(
        aws["file_mounts"].values()
    )
    assert all((ROOT / path).exists() for path in aws["file_mounts"].values())
    for key in (key for key in lab if key.endswith("_commands")):
        assert set(lab[key]) <= set(aws[key])
    assert ".python-version" in aws["file_mounts"].values()
    assert any(f"{PYTHON}-venv" in command for command in aws["setup_commands"])
    assert aws["auth_mode"] == lab["auth_mode"] == "token"
    assert aws["available_node_types"]["gpu"]["min_workers"] == 0
    assert "SHIFTDET_PRESET=full" in lab["head_setup_commands"][0]


def test_a_head_without_a_gpu_plans_for_the_gpus_that_it_can_start(
    shared_ray, tmp_path, monkeypatch
):
    aws = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    pattern = re.search(r"s\|(.*?)\|", aws["head_start_ray_commands"][0])[1]
    launched, images = re.subn(pattern, "ami-1", json.dumps(prepare_config(aws)))
    (tmp_path / cluster.LAUNCH_FILE).write_text(launched)
    assert images == 2 and "resolve:ssm:/" not in launched

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_ADDRESS", "auto")  # not used, because this process has its Ray already
    capacity = cluster.capacity()
    assert (capacity.slots, capacity.default_preset) == (16, "full")
    assert capacity.resources(16) == {"GPU": 1, "CPU": 8}


@pytest.fixture
def node(tmp_path):
    """Runs node.sh in a home folder whose pip, ray and shiftdet only note how they were called."""
    programs = tmp_path / "code" / ".venv" / "bin"
    programs.mkdir(parents=True)
    shutil.copytree(ROOT / "pipelines", tmp_path / "code" / "pipelines")
    for name in ("pyproject.toml", ".python-version"):
        shutil.copy(ROOT / name, tmp_path / "code")
    for name in ("pip", "ray", "shiftdet", PYTHON):
        note = f'echo "{name} $1 v2=$RAY_enable_autoscaler_v2 preset=$SHIFTDET_PRESET" >> ~/calls'
        (programs / name).write_text(f"#!/bin/sh\n{note}\n")
        (programs / name).chmod(0o755)

    def call(*arguments):
        # `ray up` exports the second.
        variables = {"HOME": str(tmp_path), "RAY_enable_autoscaler_v2": "1"}
        variables["PATH"] = f"{tmp_path}:{os.defpath}"
        command = ["bash", tmp_path / "code" / "pipelines" / "node.sh", *arguments]
        subprocess.run(command, env=variables, check=True)
        return (tmp_path / "calls").read_text()

    return call


def test_a_worker_in_the_heads_home_folder_changes_nothing_of_the_heads(node, tmp_path):
    calls = node("install", "head", tmp_path / "shared", "SHIFTDET_PRESET=full")
    variables = (tmp_path / ".shiftdet-cluster").read_text()
    assert node("install", "worker", tmp_path / "shared", "SHIFTDET_PRESET=own") == calls
    assert (tmp_path / ".shiftdet-cluster").read_text() == variables
    assert node("start", "worker").endswith("preset=own\n")
    assert "ray start v2=0 preset=full" in node("start", "head")


def test_an_environment_of_another_python_is_made_anew(node, tmp_path):
    (tmp_path / "code" / ".venv" / "bin" / PYTHON).rename(tmp_path / PYTHON)
    assert node("install", "head", tmp_path / "shared").startswith(f"{PYTHON} -m ")


def test_a_worker_with_its_own_home_folder_installs_and_sets_up_its_shells(node, tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared" / "versions.txt").write_text("ray==2.61.0\n")
    assert "pip install" in node("install", "worker", tmp_path / "shared")
    assert "RAY_AUTH_MODE=token" in (tmp_path / ".shiftdet-cluster").read_text()
