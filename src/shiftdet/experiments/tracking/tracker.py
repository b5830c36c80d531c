"""Copying run folders to MLflow.

Only the driver talks to MLflow, from one background thread, and only about what is already on
disk. So an outage never stalls training, and whatever was missed can be sent later.
"""

import json
import platform
import re
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shiftdet.errors import ShiftdetError
from shiftdet.experiments.process import environment_defaults, repeating
from shiftdet.experiments.runs.folders import METRICS, is_finished, read_manifest
from shiftdet.experiments.terminal import say
from shiftdet.experiments.tracking.store import (
    MLFLOW_ENVIRONMENT,
    open_store,
    tracking_uri,
    uploading,
)
from shiftdet.experiments.tracking.watchdog import TAG, watched
from shiftdet.settings import flatten, read_yaml
from shiftdet.training.monitoring.history import Row, ThinnedTail

if TYPE_CHECKING:
    from mlflow import MlflowClient

MLFLOW_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
SECONDS_BETWEEN_SYNCS = 3
METRICS_PER_REQUEST = 1000  # the most that MLflow stores in one transaction
MOST_RUNS = 50_000  # in one of MLflow's answers
PARENT = "mlflow.parentRunId"
UNSENT = "shiftdet.unsent"  # the tag of a run that ended without its files
# These commands choose a model. Their parameters are those of its recipe, once it is known.
WINNERS_RECIPE = {"adapt": "recipe.yaml", "tune": "best_recipe.yaml"}
PACKAGES = ("shiftdet", "torch", "torchvision", "timm", "ray", "mlflow")
ARTIFACTS = (
    "*.yaml",
    "*.safetensors",
    "*.html",
    "*.csv",
    "*.md",
    "*.tex",
    METRICS,
    "figures/*.png",
)


class MlflowLogger:
    """The MLflow run of one folder. Setting `status` to anything but RUNNING ends it."""

    def __init__(
        self,
        folder: Path,
        workers: int,
        parent: MlflowLogger | None = None,
        status: str = "RUNNING",
        study: str = "",
        name: str = "",
    ) -> None:
        """A folder has one MLflow run in each `study` that it is part of.

        A parent's metrics.json may name a `winner`, and list the `chosen` children by `name`.
        """
        self.name = name or folder.name
        self.folder, self.workers, self.parent, self.status = folder, workers, parent, status
        self.manifest = read_manifest(folder)
        self.id, self.study = self.manifest.id + study, study
        self.run_id = ""
        self.ended = False
        self._connected = False

    def sync(self, client: MlflowClient, experiment: str, driver: str, status: str) -> None:
        stored = "RUNNING" if self._connected else self.connect(client, experiment, driver)
        # After a failure, only the store knows what arrived, so the next sync asks it again.
        self._connected = False
        if status != "RUNNING" and self._has_other_winner():
            self._start_anew(client, experiment, driver)
        elif stored == status != "RUNNING":
            self.ended = True
            return
        self._send_history(client, self._tail.read())
        if status != "RUNNING":
            self._send_history(client, self._tail.rest())
            self._end(client, experiment, status)
        self._connected = True

    def _end(self, client: MlflowClient, experiment: str, status: str) -> None:
        """The run ends even if its files cannot be stored. A later sync then tries those again."""
        client.set_tag(self.run_id, UNSENT, "the results")
        try:
            if is_finished(self.folder):
                content = json.loads((self.folder / METRICS).read_bytes())
                self._describe(client, experiment, content)
                with uploading():
                    self._send_results(client, content)
        finally:
            client.set_terminated(self.run_id, status)
        client.delete_tag(self.run_id, UNSENT)
        self.ended = True

    def connect(self, client: MlflowClient, experiment: str, driver: str) -> str:
        """Find or create the run, learn what it holds already, and return how far it has got."""
        found = client.search_runs([experiment], f"tags.`shiftdet.id` = '{self.id}'")
        run = (
            found[0] if found else client.create_run(experiment, tags=self._tags() | {TAG: driver})
        )
        self.run_id = run.info.run_id
        if run.data.tags.get(TAG) != driver and self.status == "RUNNING":
            client.set_tag(self.run_id, TAG, driver)
        if self.parent and run.data.tags.get(PARENT) != self.parent.run_id:
            client.set_tag(self.run_id, PARENT, self.parent.run_id)
        self._latest, self._params = run.data.metrics, run.data.params
        self._tail = ThinnedTail(self.folder, after_step=int(self._latest.get("step", 0)))
        params = self.manifest.identity
        if self.manifest.kind in WINNERS_RECIPE:
            params = {k: v for k, v in params.items() if k.startswith(("fingerprint.", "sweep."))}
        self._send_params(client, params | {"world_size": self.workers})
        if self.status == "RUNNING" != run.info.status:
            client.update_run(self.run_id, status="RUNNING")
        return "RUNNING" if UNSENT in run.data.tags else run.info.status

    def _send_params(self, client: MlflowClient, params: Mapping[str, Any]) -> None:
        from mlflow.entities import Param

        new = {k: str(v) for k, v in _valid_keys(params).items() if k not in self._params}
        client.log_batch(self.run_id, params=[Param(*pair) for pair in new.items()])
        self._params |= new

    def _winners_params(self) -> dict[str, Any]:
        recipe = WINNERS_RECIPE.get(self.manifest.kind)
        if not (recipe and is_finished(self.folder)):
            return {}
        return _valid_keys(flatten(read_yaml(self.folder / recipe)))

    def _has_other_winner(self) -> bool:
        """A sweep that is extended may find one."""
        params = self._winners_params()
        return any(self._params[key] != str(params[key]) for key in params.keys() & self._params)

    def _start_anew(self, client: MlflowClient, experiment: str, driver: str) -> None:
        """MLflow cannot change a parameter, so a new run takes this one's place and children."""
        children = self._children(client, experiment)
        client.update_run(self.run_id, "FINISHED", f"{self.name} (superseded)")
        client.delete_tag(self.run_id, "shiftdet.id")
        self.connect(client, experiment, driver)
        for child in children:
            client.set_tag(child.run_id, PARENT, self.run_id)

    def _children(self, client: MlflowClient, experiment: str) -> list[Any]:
        query = f"tags.`{PARENT}` = '{self.run_id}'"
        return [run.info for run in client.search_runs([experiment], query, max_results=MOST_RUNS)]

    def _tags(self) -> dict[str, str]:
        tags = {f"version.{package}": version(package) for package in PACKAGES} | {
            "version.python": platform.python_version(),
            "shiftdet.id": self.id,
            "shiftdet.command": self.manifest.kind,
            "shiftdet.folder": str(self.folder),
            "mlflow.runName": self.name,
        }
        tags |= {"shiftdet.study": self.study} if self.study else {}
        return tags | ({PARENT: self.parent.run_id} if self.parent else {})

    def _send_history(self, client: MlflowClient, rows: list[Row]) -> None:
        """Send whole steps in each request, so that the `step` metric says what has arrived."""
        batch: list[tuple[str, float, int]] = []
        for row in rows:
            if self._latest.get("world_size") != self.workers:
                row = row | {"world_size": self.workers}
            if len(batch) + len(row) > METRICS_PER_REQUEST:
                self._send(client, batch)
                batch = []
            batch += [(key, value, row["step"]) for key, value in _valid_keys(row).items()]
            self._latest |= row
        self._send(client, batch)

    def _describe(self, client: MlflowClient, experiment: str, content: dict[str, Any]) -> None:
        tags: dict[str, Any]
        tags = {key: content[key] for key in ("used_target_labels", "winner") if key in content}
        tags |= flatten(content.get("target_labels", {}), "target_labels.")
        tags |= {f"data.{role}": data["location"] for role, data in content.get("data", {}).items()}
        for key, value in tags.items():
            client.set_tag(self.run_id, key, value)
        self._send_params(client, self._winners_params())
        if "winner" in content:
            chosen = content.get("chosen", [content["winner"]])
            for child in self._children(client, experiment):
                client.set_tag(child.run_id, "chosen", child.run_name in chosen)

    def _send_results(self, client: MlflowClient, content: dict[str, Any]) -> None:
        per_class = _valid_keys(content.get("per_class", {}))
        scores = content | {f"ap50/{name}": score for name, score in per_class.items()}
        step, model = int(self._latest.get("step", 0)), None
        try:
            for pattern in ARTIFACTS:
                for path in self.folder.glob(pattern):
                    client.log_artifact(self.run_id, str(path), pattern.rpartition("/")[0] or None)
            # Not for each trial, because the model is a second copy of the weights.
            if self.parent is None and any(self.folder.glob("*.safetensors")):
                from shiftdet.experiments.serving import log_model

                log_model(client, self.run_id, self.folder)
                outputs: Any = client.get_run(self.run_id).outputs
                logged = client.get_logged_model(outputs.model_outputs[0].model_id)
                model = None if logged.metrics else logged.model_id
        finally:  # one entry serves both the run and its model
            new = [
                (key, score, step)
                for key, score in scores.items()
                if isinstance(score, float) and (model or self._latest.get(key) != score)
            ]
            self._send(client, new, model)

    def _send(
        self, client: MlflowClient, points: list[tuple[str, float, int]], model: str | None = None
    ) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [Metric(key, value, now, step, model_id=model) for key, value, step in points]
        client.log_batch(self.run_id, metrics=metrics, synchronous=True)


def _valid_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    """The same values under distinct keys that MLflow accepts: short, tidy, relative paths."""
    valid: dict[str, Any] = {}
    for key, value in values.items():
        key = re.sub(r"[^\w./\- ]|(?<!\w)[./]|[./](?!\w)", "_", key[:200]) or "_"
        while key in valid:
            key += "_"
        valid[key] = value
    return valid


class Tracker:
    """Keeps any number of loggers up to date, and carries on when MLflow does not answer."""

    def __init__(self, root: MlflowLogger) -> None:
        self.root = root
        self.loggers = [root]
        self.fault, self.mark = "", uuid.uuid4().hex  # the fault is that of the latest sync
        self._uri = tracking_uri()
        self._store: tuple[MlflowClient, str] | None = None

    def follow(self, logger: MlflowLogger) -> MlflowLogger:
        self.loggers.append(logger)
        return logger

    def sync(self) -> None:
        # Each kind of store and artifact repository raises errors of its own.
        errors: list[Exception] = []
        try:
            client, experiment = self._store = self._store or open_store(self._uri)
            # Read first: a run that has ended has its whole history on disk, and its children too.
            loggers = {logger: logger.status for logger in self.loggers if not logger.ended}
            # A parent starts before its children. It ends after them, since it marks them.
            for parent in {logger.parent for logger in loggers}:
                if parent and not parent.run_id:
                    parent.connect(client, experiment, self.mark)
            for logger in sorted(loggers, key=lambda logger: logger.parent is None):
                try:
                    logger.sync(client, experiment, self.mark, loggers[logger])
                except Exception as error:
                    errors.append(error)
                    self._store = None  # if the store itself still works, the others go on
                    self._store = open_store(self._uri)
        except Exception as error:
            errors.append(error)
        fault = _explained(errors[-1]) if errors else ""
        if fault and not self.fault:
            say(f"Cannot log to MLflow for now; the work goes on. {fault}")
        self.fault = fault


def _explained(error: Exception) -> str:
    if isinstance(error, ShiftdetError):
        return str(error)
    cause: BaseException = error  # MLflow's own message is long, and has the cause at its end
    while cause.__context__:
        cause = cause.__context__
    return (
        f"{type(cause).__name__}: {cause!s:.300}. "
        "Put that right, or name another store in MLFLOW_TRACKING_URI."
    )


@contextmanager
def tracking(root: MlflowLogger) -> Iterator[Tracker]:
    """Follow `root`, and any loggers added to the tracker. None is left RUNNING afterwards."""
    tracker = Tracker(root)
    status = "KILLED"
    with (
        environment_defaults(MLFLOW_ENVIRONMENT),
        watched(tracker.mark),
        repeating(tracker.sync, SECONDS_BETWEEN_SYNCS),
    ):
        try:
            yield tracker
            status = "FINISHED"
        except Exception:
            status = "FAILED"
            raise
        finally:
            for logger in reversed(tracker.loggers):
                if logger.status == "RUNNING":
                    logger.status = status
    if tracker.fault:
        say(
            f"MLflow lacks part of {root.folder}. {tracker.fault} "
            "After that, the same command sends the rest."
        )
