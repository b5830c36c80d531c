"""A long job in chunks, each saved as it ends, so that the same command finishes a killed one."""

import hashlib
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np
from filelock import FileLock, Timeout

from shiftdet.atomic import replacing
from shiftdet.data import cache
from shiftdet.data.images import file_and_page
from shiftdet.errors import ShiftdetError
from shiftdet.evaluation.predictions import Prediction
from shiftdet.inference.detections import Result
from shiftdet.inference.inputs import Inputs, is_video

FORMAT_VERSION = 1
CHUNK_IMAGES, CHUNK_BYTES = 256, 2**27  # an average chunk has this many images, or bytes of files
LONGEST = 4  # times the average


@dataclass(frozen=True)
class Chunk:
    key: str  # changes with the model, its settings and any of the files
    start: int
    stop: int
    work: float  # in average chunks


def split(inputs: Inputs, model: str) -> Iterator[Chunk]:
    """Names decide where chunks end, so adding or removing a file changes only its own chunk."""
    start, work, stamps = 0, 0.0, []
    for stop, name in enumerate(inputs.names, 1):
        file, _ = file_and_page(f"{inputs.root}/{name}")
        stamps.append((name, cache.stamp(file)))
        weight = 1 / CHUNK_IMAGES
        with suppress(OSError):
            weight += os.path.getsize(file) / CHUNK_BYTES  # noqa: PTH202 - a Path takes twice as long
        work += weight
        is_drawn = zlib.crc32(os.fsencode(name)) < weight * 2**32
        if is_drawn or work >= LONGEST or is_video(name) or stop == len(inputs.names):
            key = hashlib.sha256(ascii((FORMAT_VERSION, model, stamps)).encode()).hexdigest()
            yield Chunk(key[:32], start, stop, work)
            start, work, stamps = stop, 0.0, []


def pack(result: Result) -> bytes:
    """The length of a MessagePack record, and the record."""
    found = result.found
    arrays = found.boxes.astype("<f4"), found.scores.astype("<f4"), found.labels.astype("<i8")
    record = msgspec.msgpack.encode(vars(result) | {"found": [a.tobytes() for a in arrays]})
    return len(record).to_bytes(4) + record


def unpack(file: BinaryIO) -> Iterator[Result]:
    while length := int.from_bytes(file.read(4)):
        fields = msgspec.msgpack.decode(file.read(length))
        boxes, scores, labels = map(
            np.frombuffer, fields.pop("found"), ("<f4", "<f4", "<i8"), strict=True
        )
        yield Result(found=Prediction(boxes.reshape(-1, 4), scores, labels), **fields)


@dataclass(frozen=True)
class ChunkFolder:
    path: Path

    def is_done(self, chunk: Chunk) -> bool:
        """A chunk with an unreadable file is tried again, since the cause may have passed."""
        saved = self.path / chunk.key
        return saved.exists() and not any(result.error for result in self.read(chunk))

    def save(self, chunk: Chunk, results: Iterable[Result]) -> None:
        with replacing(self.path / chunk.key) as file:
            file.writelines(map(pack, results))

    def read(self, chunk: Chunk) -> Iterator[Result]:
        with (self.path / chunk.key).open("rb") as file:
            yield from unpack(file)

    def remove(self) -> None:
        shutil.rmtree(self.path)


@contextmanager
def chunk_folder(out: Path) -> Iterator[ChunkFolder]:
    """A hidden folder beside `out`, which one process holds at a time."""
    folder = out.with_name(f".{out.name}.chunks")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / "lock").acquire(blocking=False)
    except Timeout:
        raise ShiftdetError(
            f"Another `predict` is writing {out} now. Wait for it, or choose another --out."
        ) from None
    with lock:
        yield ChunkFolder(folder)
