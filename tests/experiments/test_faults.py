"""Real kills of processes that the tests started. docs/faults.md lists them."""

import resource
import secrets
import signal
import socket
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest
from commands import (
    PATIENCE,
    assert_same_weights,
    data_options,
    mlflow_curve,
    mlflow_run,
    mlflow_runs,
    run,
    started,
    train_undisturbed,
    wait_until,
)

from shiftdet.data.domains import read_domains
from shiftdet.errors import ShiftdetError
from shiftdet.experiments.process import environment
from shiftdet.training import checkpoints
from shiftdet.training.loop import fit
from shiftdet.training.monitoring.history import read_history
from shiftdet.training.recipe_files import load_recipe
from shiftdet.training.workers import Workers


@pytest.mark.slow
def test_a_run_on_two_nodes_survives_two_deaths(faulty_model, tiny_scenes, tmp_path):
    loopback_only = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_worker_niceness": "0",  # or the tests that run beside this one starve its workers
        "RAY_health_check_initial_delay_ms": "0",  # Ray would take 20 seconds to miss a node
        "RAY_health_check_period_ms": "300",
        "RAY_enable_worker_prestart": "0",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
    }
    script, out = Path(__file__).parents[1] / "two_nodes.py", tmp_path / "run"
    with environment(loopback_only):
        run(faulty_model, tiny_scenes.source, tiny_scenes.target, out, program=(str(script),))

    events = (tmp_path / "fault.log").read_text().split()
    assert len({event for event in events if event.startswith("node:")}) == 2
    assert [event for event in events if ":" not in event] == ["checkpoint", "node"]
    recipe = load_recipe(faulty_model, "smoke", {"steps": 8})
    assert_same_weights(out, train_undisturbed(recipe, tiny_scenes, tmp_path / "undisturbed"))
    assert [step for step, _ in mlflow_curve(out, "loss/total")] == list(range(1, 9))
    assert mlflow_run(out).info.status == "FINISHED"
    assert not list(out.rglob("*.partial"))


def processes_marked(mark):
    """Those whose environment holds the mark, which every descendant of a command inherits."""
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        try:
            if mark.encode() in path.read_bytes():
                found.append(path.parent.name)
        except OSError:  # it has just ended, or is another user's
            continue
    return found


SMOKE = ["--preset", "smoke", "--steps", 30]
COMMANDS = {
    "train": (
        ["train", "--model", "steered_teacher_fcos", "--preset", "smoke", "--steps", 90],
        ".",
    ),
    "tune": (["tune", "beta", *SMOKE], "trials/002-seed0"),
    "adapt": (["adapt", *SMOKE], "candidates/steered_fcos"),
    "reproduce": (
        [
            "reproduce",
            "--preset",
            "smoke",
            "--set",
            "steps=30",
            "--seeds",
            2,
            "--only",
            "csda_fcos",
            "overview",
        ],
        "runs/csda_fcos-seed1",
    ),
}


@pytest.fixture(scope="module")
def undisturbed(tiny_scenes, tmp_path_factory):
    folders = {}

    def folder(name):
        if name not in folders:
            folders[name] = tmp_path_factory.mktemp(name)
            run(*COMMANDS[name][0], *data_options(tiny_scenes), "--out", folders[name])
        return folders[name]

    return folder


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT], ids=["SIGKILL", "Ctrl-C"])
@pytest.mark.parametrize("name", COMMANDS)
def test_a_stopped_command_leaves_nothing_behind_and_resumes_to_the_same_weights(
    name, stop, tiny_scenes, undisturbed, tmp_path
):
    (arguments, middle), out, mark = COMMANDS[name], tmp_path / "out", uuid.uuid4().hex
    command = [*arguments, *data_options(tiny_scenes), "--out", out]
    with environment({"SHIFTDET_TEST_MARK": mark}), started(*command) as process:
        wait_until(lambda: read_history(out / middle) and mlflow_runs(out), process)
        assert len(processes_marked(mark)) > 3
        process.send_signal(stop)
        assert process.wait(PATIENCE) == (130 if stop == signal.SIGINT else -stop)
    assert not (out / "metrics.json").exists()
    wait_until(lambda: not processes_marked(mark))
    assert "RUNNING" not in {logged.info.status for logged in mlflow_runs(out)}

    run(*command)
    assert mlflow_run(out).info.status == "FINISHED"
    assert "RUNNING" not in {logged.info.status for logged in mlflow_runs(out)}
    models = [path.parent.relative_to(out) for path in out.rglob("model.safetensors")]
    assert len(models) == len(list(undisturbed(name).rglob("model.safetensors"))) > 0
    for folder in models:
        assert_same_weights(out / folder, undisturbed(name) / folder)


def test_a_refused_write_keeps_the_last_checkpoint_and_the_run_goes_on_later(tiny_scenes, tmp_path):
    """The system refuses to let a file grow, as it does on a full disk."""
    recipe, out = load_recipe("source_only_fcos", "smoke"), tmp_path / "run"
    arguments = (recipe, read_domains(tiny_scenes.source, None, None), out, Workers.current("cpu"))
    fit(*arguments, until=4)
    (kept,) = (out / "checkpoints").iterdir()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (kept.stat().st_size // 2, limits[1]))
    try:
        with pytest.raises(ShiftdetError, match=r"Cannot write .*step-0+10\.pt.*intact"):
            fit(*arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list((out / "checkpoints").iterdir()) == [kept] == [checkpoints.newest_checkpoint(out)]
    fit(*arguments)
    fit(*arguments[:2], tmp_path / "undisturbed", arguments[3])
    assert_same_weights(out, tmp_path / "undisturbed")


@pytest.mark.parametrize(
    ("total", "steps", "seconds", "is_due"),
    [
        (70_000, 1, 600, True),
        (70_000, 6_999, 599, False),
        (800, 80, 30, True),
        (800, 79, 500, False),
        (800, 400, 29, False),
        (100, 24, 500, False),
    ],
)
def test_checkpoints_come_as_often_as_the_docs_say(total, steps, seconds, is_due, monkeypatch):
    monkeypatch.setattr(checkpoints, "time", SimpleNamespace(monotonic=iter([0, seconds]).__next__))
    assert checkpoints.CheckpointTimer(0, total).is_due(steps) == is_due
