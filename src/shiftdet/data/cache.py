"""Parquet copies of slow reads, kept in the user's cache folder and never beside the data."""

import hashlib
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from shiftdet.atomic import replacing
from shiftdet.errors import ShiftdetError

VERSION = 5  # Raise it whenever a reader's result changes: older entries are then passed over.
SLOW_SECONDS = 0.5


def stamp(path: str | Path) -> int:
    """A number that changes when the file does; 0 if there is no such file."""
    try:
        status = os.stat(path)  # noqa: PTH116 - a Path for each of 100,000 files doubles the time.
    except OSError, ValueError:
        return 0
    # The change time also moves when a copy or an archive restores an old modification time.
    return hash((status.st_size, status.st_mtime_ns, status.st_ctime_ns)) or 1


def signature(paths: Iterable[Path]) -> bytes:
    return hashlib.sha256(repr([(str(path), stamp(path)) for path in paths]).encode()).digest()


def home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shiftdet"


class Entry:
    """One cached table. A newer result replaces it, so the cache does not grow with edits."""

    def __init__(self, key: str) -> None:
        name = hashlib.sha256(os.fsencode(key)).hexdigest()[:32]
        self.path = home() / f"data-v{VERSION}" / f"{name}.parquet"
        self.started = time.monotonic()

    def load(self) -> pa.Table | None:
        """The table, or None if it is absent or damaged."""
        with (
            suppress(OSError, pa.ArrowException),
            pq.ParquetFile(self.path, page_checksum_verification=True) as file,
        ):
            return file.read()
        return None

    def is_worth_saving(self) -> bool:
        return time.monotonic() - self.started >= SLOW_SECONDS

    def save(self, table: pa.Table) -> None:
        # A full or read-only cache folder costs time on the next read, and nothing else.
        with suppress(OSError, ShiftdetError):
            self.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            write_parquet(table, self.path)


def write_parquet(table: pa.Table, path: Path) -> None:
    """Write whole or not at all, since other processes may be reading."""
    with replacing(path) as file:
        pq.write_table(
            table, file, use_dictionary=False, write_page_checksum=True, row_group_size=10_000
        )
