"""Running shiftdet as a user does, and reading what it left in MLflow."""

import subprocess
import sys
import time
from contextlib import contextmanager

from shiftdet.experiments.store import open_store, tracking_uri

PATIENCE = 600  # seconds; only there to turn a hang into a failure


def data_options(scenes):
    return ["--source", scenes.source, "--target", scenes.target, "--val", scenes.target_val]


@contextmanager
def started(*arguments, program=("-m", "shiftdet")):
    command = [sys.executable, *program, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as p:
        try:
            yield p
        finally:
            p.terminate()


def run(*arguments, **options):
    """The standard output and error of a command that must succeed."""
    with started(*arguments, **options) as process:
        output, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0, errors
    return output, errors


def assert_quiet(text):
    for noise in ("Traceback", "WARNING", "INFO", "Warning", "pid="):
        assert noise not in text


def wait_until(condition, process):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.05)


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


def mlflow_client():
    return open_store(tracking_uri())[0]


def mlflow_run(folder):
    """The one MLflow run of a folder."""
    client, experiment = open_store(tracking_uri())
    runs = client.search_runs([experiment])
    (found,) = [run for run in runs if run.data.tags["shiftdet.folder"] == str(folder)]
    return found


def mlflow_curve(folder, key):
    points = mlflow_client().get_metric_history(mlflow_run(folder).info.run_id, key)
    return sorted((point.step, point.value) for point in points)
