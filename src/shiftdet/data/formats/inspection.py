"""Finding each image on disk and decoding it once, in threads, with the results cached."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shiftdet.data import cache, files
from shiftdet.data.dataset import fold
from shiftdet.data.images import UnreadableImage, file_and_page, inspect_image

NAMES_SAMPLED = 50
# What Label Studio puts before the name of a file that it takes in or hands out.
UPLOAD_PREFIX = re.compile(r"(?<![^/])(?:[0-9a-f]{8}(?:-|__)|\d+__)+(?=[^/]+$)")
DEEPEST = 32  # Folders of a name that are compared.
BATCH = 1024  # Images handed to the threads at once, which bounds the queue.
FACTS = {
    "height": np.int32,
    "width": np.int32,
    "orientation": np.int8,
    "digest": np.uint64,
    "pages": np.int32,
    "frames": np.int32,
}


@dataclass(frozen=True)
class Inspection:
    """What is on disk for each name. A missing or unreadable image has the size 0."""

    root: Path
    names: list[str]  # Relative to the root, and never leading out of it.
    sizes: np.ndarray
    orientations: np.ndarray
    digests: np.ndarray
    pages: np.ndarray
    frames: np.ndarray
    missing: np.ndarray
    unreadable: dict[int, str]  # Row to cause.


class NameIndex:
    """Finds the file meant by a name from elsewhere: a URL, other folders above it, another case.

    A `loose` index also lets a name lack its folders, suffix or upload prefix, if one file fits.
    """

    def __init__(self, names: Iterable[str], *, loose: bool = False) -> None:
        self.names = set(names)
        self.folded = {fold(name): name for name in sorted(self.names)}
        self.partial: dict[str, str | None] = {}
        for name in self.names if loose else ():
            for key in self._short_forms(name):
                for form in (key, files.stem(key)):
                    self.partial[form] = name if self.partial.get(form, name) == name else None
        # A whole name without its suffix comes before the end of a longer one.
        self.stems = {files.stem(key): name for key, name in self.folded.items() if loose}

    def find(self, stated: str) -> str | None:
        if stated in self.names:
            return stated
        for key in dict.fromkeys(
            [*_endings(fold(stated)), *_endings(fold(files.from_url(stated)))]
        ):
            if name := self.folded.get(key) or self.stems.get(key) or self.partial.get(key):
                return name
        return next(filter(None, map(self.partial.get, self._short_forms(stated))), None)

    @staticmethod
    def _short_forms(name: str) -> list[str]:
        path = fold(files.from_url(name)).replace("\\", "/")
        return [
            end
            for form in dict.fromkeys([path, UPLOAD_PREFIX.sub("", path)])
            for end in _endings(form)
        ]


def inspect_images(folders: Sequence[Path], names: list[str], key: str) -> Inspection:
    """Inspect the named images. Those unchanged since the last call with this key are not read."""
    root, names = _choose_root(folders, names), list(names)
    folder = str(root)
    stamps = np.array([_stamp(folder, name) for name in names], np.int64)
    if not stamps.all():
        lost = np.flatnonzero(stamps == 0).tolist()
        found = _respell([names[row] for row in lost], root, loose=not stamps.any())
        # Two names that end alike, as cam1/a.jpg and cam2/a.jpg do, are not one image.
        meanings = dict(zip(names, names, strict=True)) | found
        claims = Counter(meanings.values())
        for row in lost:
            if claims[meanings[names[row]]] == 1:
                names[row] = meanings[names[row]]
                stamps[row] = _stamp(root, names[row])
    root, names = _inside_one_folder(root, names, stamps != 0)

    entry = cache.Entry(f"images {root} {key}")
    facts = _recall(entry.load(), names, stamps)
    pending = np.flatnonzero((facts["height"] == 0) & (stamps != 0)).tolist()
    unreadable = {}

    def inspect(row: int) -> None:
        try:
            for column, value in zip(FACTS, inspect_image(root / names[row]), strict=True):
                facts[column][row] = value
        except UnreadableImage as error:
            unreadable[row] = error.cause

    in_threads(inspect, pending)
    if len(pending) > len(unreadable) and entry.is_worth_saving():
        entry.save(pa.table({"name": names, "stamp": stamps, **facts}))
    sizes = np.stack([facts["height"], facts["width"]], axis=1)
    _, _, orientations, digests, pages, frames = facts.values()
    missing = stamps == 0
    return Inspection(root, names, sizes, orientations, digests, pages, frames, missing, unreadable)


def unlisted_files(disk: Inspection) -> list[str]:
    """The other files in the folders that hold the inspected images."""
    listed = set(disk.names)
    prefixes = {name[: name.rfind("/") + 1] for name in compress(disk.names, ~disk.missing)}
    others = []
    for prefix in sorted(prefixes):
        with files.naming(disk.root / prefix):
            names = os.listdir(disk.root / prefix)  # noqa: PTH208 - there may be 100,000.
        others += sorted(
            prefix + name
            for name in names
            if prefix + name not in listed and files.is_visible(name)
        )
    return others


def in_threads[A, B](work: Callable[[A], B], items: Sequence[A]) -> list[B]:
    """`map` over a few threads. Image decoders release the interpreter's lock."""
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        starts = range(0, len(items), BATCH)
        return [done for start in starts for done in pool.map(work, items[start : start + BATCH])]


def _recall(known: pa.Table | None, names: list[str], stamps: np.ndarray) -> dict[str, np.ndarray]:
    facts: dict[str, np.ndarray] = {c: np.zeros(len(names), kind) for c, kind in FACTS.items()}
    if known is not None:
        found = pc.index_in(pa.array(names, pa.string()), known["name"].combine_chunks())
        rows = found.fill_null(-1).to_numpy()
        fresh = (rows >= 0) & (known["stamp"].to_numpy()[rows] == stamps)
        for column, values in facts.items():
            values[fresh] = known[column].to_numpy()[rows[fresh]]
    return facts


def _join(root: Path | str, name: str) -> str:
    return name if name.startswith("/") else f"{root}/{name}"


def _stamp(root: Path | str, name: str) -> int:
    return cache.stamp(file_and_page(_join(root, name))[0])


def _endings(name: str) -> list[str]:
    r"""`C:\data\a.jpg` gives `C:/data/a.jpg`, `data/a.jpg` and `a.jpg`."""
    parts = name.replace("\\", "/").split("/")
    return [
        "/".join(parts[start:])
        for start in range(len(parts))
        if not start or len(parts) - start < DEEPEST
    ]


def _choose_root(folders: Sequence[Path], names: list[str]) -> Path:
    """The first folder that holds most of a sample of the names, whole or failing that in part."""
    sample = [_endings(name) for name in names[:: len(names) // NAMES_SAMPLED + 1]]

    def found_in(folder: Path) -> tuple[int, int]:
        found = [[_stamp(folder, name) != 0 for name in ends] for ends in sample]
        return sum(ends[0] for ends in found), sum(map(any, found))

    best = max(folders, key=found_in)
    if any(found_in(best)):
        return best
    whole = [ends[0] for ends in sample]
    return next((folder for folder in folders if _respell(whole, folder, loose=True)), best)


def _respell(names: list[str], root: Path, *, loose: bool) -> dict[str, str]:
    """The file under `root` that each name means, for those that mean one."""
    on_disk = list(files.walk(root))
    indexes = [NameIndex(on_disk)]
    if loose:  # Another split's folder may hold different images under the same names.
        own = (name for name in on_disk if not any(map(files.is_split, name.split("/")[:-1])))
        indexes.append(NameIndex(own, loose=True))
    found = ((name, index.find(name)) for index in reversed(indexes) for name in names)
    return {name: file for name, file in found if file}


def _inside_one_folder(root: Path, names: list[str], exists: np.ndarray) -> tuple[Path, list[str]]:
    """Rebase absolute and `..` names, so that files written under such names stay in place."""
    if not any(name.startswith("/") or "../" in name for name in names) or not exists.any():
        return root, names
    paths = [os.path.normpath(_join(root, name)) for name in names]
    parents = {path.rpartition("/")[0] or "/" for path, ok in zip(paths, exists, strict=True) if ok}
    common = os.path.commonpath(list(parents))
    return Path(common), [
        path[len(common) :].lstrip("/") if ok else name
        for path, name, ok in zip(paths, names, exists, strict=True)
    ]
