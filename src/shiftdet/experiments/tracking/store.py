"""The MLflow store: where it is, and opening it."""

import logging
import os
import sqlite3
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from shiftdet.errors import ShiftdetError
from shiftdet.experiments.process import environment, importing

if TYPE_CHECKING:
    from mlflow import MlflowClient

SQLITE = "sqlite:///"
TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
MLFLOW_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # We try again by ourselves; MLflow's own retries would hold up the end of a run for minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    TIMEOUT: "10",  # seconds
    # The server's job runners take 2 GB and have nothing to do here.
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}


def tracking_uri() -> str:
    data_home = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share")
    return os.environ.get("MLFLOW_TRACKING_URI") or f"{SQLITE}{data_home}/shiftdet/mlflow.db"


def open_store(uri: str) -> tuple[MlflowClient, str]:
    """A client and our experiment's id. Creates it, and an SQLite store, as needed.

    A fault that waiting cannot cure is a `ShiftdetError` with its remedy.
    """
    with importing():
        from mlflow import MlflowClient  # seconds to import, so not before it is needed
        from mlflow.exceptions import MlflowException

    logging.getLogger("alembic").setLevel(logging.ERROR)
    if not uri.startswith(SQLITE):
        try:
            client = MlflowClient(uri)  # asks no server yet
        except MlflowException as error:
            raise ShiftdetError(
                "MLflow refuses the store that MLFLOW_TRACKING_URI names. Unset it, or set it to "
                f"a server or to {SQLITE}/some/folder/mlflow.db. MLflow says: {error!s:.200}"
            ) from None
        return client, _experiment(client, artifacts=None)
    database = Path(uri.removeprefix(SQLITE)).resolve()
    database.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{database}.lock"):  # two processes that create the schema together corrupt it
        if database.exists():
            _check_database(database)
        client = MlflowClient(uri)
        return client, _experiment(client, (database.parent / "mlartifacts").as_uri())


def uploading() -> AbstractContextManager[None]:
    """A server that has just answered may take minutes over a large file."""
    return environment({TIMEOUT: str(max(int(os.environ.get(TIMEOUT, 0)), 120))})


def _check_database(database: Path) -> None:
    """MLflow would try to open a damaged file for minutes."""
    try:
        with closing(sqlite3.connect(database)) as connection:
            connection.execute("SELECT count(*) FROM sqlite_master")
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise
        raise ShiftdetError(
            f"MLflow's database {database} cannot be opened: {error}. Move it away, and a new "
            "one is made, or name another store in MLFLOW_TRACKING_URI."
        ) from None


def _experiment(client: MlflowClient, artifacts: str | None) -> str:
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "shiftdet"
    if experiment := client.get_experiment_by_name(name):
        if experiment.lifecycle_stage == "deleted":
            raise ShiftdetError(
                f"MLflow's experiment {name!r} was deleted, and its name stays taken. Set "
                "MLFLOW_EXPERIMENT_NAME to another name, or restore it with "
                f"`mlflow experiments restore -x {experiment.experiment_id}`."
            )
        return experiment.experiment_id
    kind = {"mlflow.experimentKind": "custom_model_development"}  # the UI opens on runs, not traces
    return client.create_experiment(name, artifacts, kind)
