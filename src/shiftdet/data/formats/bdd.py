"""BDD100k: a JSON list of frames for each split, or a JSON file for each image."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Annotated

import msgspec

from shiftdet.data import files
from shiftdet.data.benchmarks.archives import BDD_IMAGES, BDD_LABELS
from shiftdet.data.dataset import Dataset, fold
from shiftdet.data.findings import Finding
from shiftdet.data.formats.base import (
    NO_SIZE,
    Box,
    Collector,
    Reader,
    Size,
    Splits,
    named_splits,
    unlabelled,
)
from shiftdet.data.formats.folder import BenchmarkImages, Images
from shiftdet.data.formats.one_file.label_file import MANY_FILES
from shiftdet.data.formats.parsing import decode, decode_loosely
from shiftdet.data.formats.per_image.sidecars import Sidecars

# Both releases' names, brought to Cityscapes' spelling.
SPELLINGS = {"pedestrian": "person", "motor": "motorcycle", "bike": "bicycle"}
# BDD100k's own evaluation makes these ignore regions of the class they resemble.
DOUBTFUL = {"other person": "person", "other vehicle": "car", "trailer": "truck"}
TIMES_OF_DAY = {"daytime": "daytime", "night": "night", "dawn-dusk": "dawn/dusk"}
LABEL_FOLDERS = ("labels/det_20", "det_20", "labels", ".")  # The newer release first.
LABEL_NAME = re.compile(r"(?i)(?:det|det_v2|bdd100k_labels_images)_(train|val|test)\w*\.json")


class Attributes(msgspec.Struct, gc=False):
    timeofday: str | None = None
    crowd: bool | None = None
    ignored: bool | None = None


class Corners(msgspec.Struct, gc=False):
    x1: float
    y1: float
    x2: float
    y2: float


class Label(msgspec.Struct, gc=False):
    category: str
    box2d: Corners | None = None  # Lanes and drivable areas have none.
    attributes: Attributes | None = None


class BareFrame(msgspec.Struct, gc=False):
    name: str
    attributes: Attributes | None = None


class Frame(BareFrame):
    labels: list[Label] | None = None


class Moment(msgspec.Struct, gc=False):
    objects: list[Label] | None = None


class Clip(msgspec.Struct, gc=False):
    """An image's own file. It has its objects in one frame, or as `labels`."""

    frames: Annotated[list[Moment], msgspec.Meta(max_length=1)] = []
    labels: list[Label] | None = None


class Conditions(msgspec.Struct, gc=False):
    attributes: Attributes | None = None


@dataclass(frozen=True)
class Bdd(Reader):
    format = "BDD100k"
    file: Path
    time_of_day: str | None

    def image_folders(self) -> list[Path]:
        here, named = self.file.parent, LABEL_NAME.fullmatch(self.file.name)
        places = [f"{top}/{named[1]}" for top in ("images/100k", "100k", "images") if named]
        own = [files.child(above, *places) for above in self.file.parents[:3]]
        return [*filter(None, own), here / "images", here / "data", here]

    def inputs(self) -> Iterable[Path]:
        return [self.file, self.image_folders()[0]]

    def read_images(self) -> Dataset:
        frames, notes = self._frames(list[BareFrame])
        return unlabelled([frame.name for frame in frames], notes)

    def read(self) -> Dataset:
        frames, notes = self._frames(list[Frame])
        collector = Collector()
        for frame in frames:
            boxes = [_box(label, label.box2d) for label in frame.labels or [] if label.box2d]
            collector.add(frame.name, boxes)
        return collector.finish().with_findings(notes)

    def _frames[F: BareFrame](self, kind: type[list[F]]) -> tuple[list[F], list[Finding]]:
        folders = self.image_folders()
        if LABEL_NAME.fullmatch(self.file.name) and not any(map(files.holds, folders)):
            raise BDD_IMAGES.missing_from(_root_above(self.file.parent).parent)
        what = "a list of BDD100k frames"
        text = files.read_utf8(self.file)
        # Respelling keys takes many times the memory, and the published files are a gigabyte.
        is_usual = all(key in text for key in (b'"name"', b'"labels"', b'"box2d"', b'"x1"'))
        frames = (decode if is_usual else decode_loosely)(text, kind, self.file, what)
        listed: set[str] = {frame.name for frame in frames}
        notes = [
            Finding(f"images left out because {self.file.name} does not list them", name)
            for name in files.walk(folders[0])
            if name not in listed
        ]
        if self.time_of_day is None:
            return frames, notes
        names, attributes = [frame.name for frame in frames], [frame.attributes for frame in frames]
        keep, unknown = _at_time(self.time_of_day, names, attributes)
        return list(compress(frames, keep)), notes + unknown


@dataclass(frozen=True)
class BddPerImage(Sidecars):
    format = "BDD100k"
    suffix = ".json"
    signature = re.compile(rb'(?is)\{.*?"\s*(box_?2d|time_?of_?day)\s*"\s*:')
    folder_names = (("images/100k", "labels/100k"), ("images", "labels"))

    time_of_day: str | None = None

    @classmethod
    def find(cls, path: Path) -> Splits:
        return named_splits(
            subset
            for name, images, labels in cls.layouts(path)
            for subset in _subsets(name, partial(cls, images, labels))
        )

    @classmethod
    def looks_like_labels(cls, file: Path) -> bool:
        start = files.head(file).lower()
        return super().looks_like_labels(file) and (b'"frames"' in start or b'"labels"' in start)

    def parse(self, file: Path) -> tuple[list[Box], Size]:
        clip = decode_loosely(files.read_utf8(file), Clip, file, "the BDD100k labels of one image")
        labels = (clip.frames[0].objects if clip.frames else clip.labels) or []
        return [_box(label, label.box2d) for label in labels if label.box2d], NO_SIZE

    def read(self) -> Dataset:
        return self._chosen(super().read())

    def read_images(self) -> Dataset:
        return self._chosen(super().read_images())

    def _chosen(self, dataset: Dataset) -> Dataset:
        if self.time_of_day is None:
            return dataset
        names, label_of = dataset.table["file_name"].to_pylist(), dict(self.pairs()[0])
        attributes = [
            decode_loosely(files.read_utf8(file), Conditions, file, "BDD100k").attributes
            if file
            else None
            for file in map(label_of.get, names)
        ]
        keep, unknown = _at_time(self.time_of_day, names, attributes)
        return dataset.where(keep).with_findings(unknown)


def _at_time(
    wanted: str, names: list[str], attributes: Sequence[Attributes | None]
) -> tuple[list[bool], list[Finding]]:
    """Which images are of this time of day, and a note for each that is of none."""
    times = [fold((own and own.timeofday) or "undefined") for own in attributes]
    unknown = [
        Finding("images left out because their time of day is unknown", name, time)
        for name, time in zip(names, times, strict=True)
        if time not in TIMES_OF_DAY.values()
    ]
    return [time == wanted for time in times], unknown


def _box(label: Label, corners: Corners) -> Box:
    name = fold(label.category)
    flagged = label.attributes and (label.attributes.crowd or label.attributes.ignored)
    # As in BDD100k's own tools, a box includes the pixel at x2, y2.
    return Box(
        SPELLINGS.get(name) or DOUBTFUL.get(name) or label.category,
        (corners.x1, corners.y1, corners.x2 + 1, corners.y2 + 1),
        crowd=bool(flagged) or name in DOUBTFUL,
    )


def _root_above(folder: Path) -> Path:
    while folder.name in ("labels", "det_20", "images", "100k"):
        folder = folder.parent
    return folder


def _subsets(split: str, at: Callable[[str | None], Reader]) -> Iterable[tuple[str, Reader]]:
    yield split, at(None)
    for name, time_of_day in TIMES_OF_DAY.items():
        yield f"{split}-{name}".lstrip("-"), at(time_of_day)


def _is_frames(file: Path) -> bool:
    start = files.head(file).lower()
    keys = (b'"box2d"', b'"timeofday"')
    return start.startswith(b"[") and b'"name"' in start and any(key in start for key in keys)


def _is_old_release(file: Path) -> bool:
    return file.name.lower().startswith("bdd100k_labels")


def find(path: Path) -> Splits:
    if path.is_file():
        known = files.suffix(path.name) == ".json" and _is_frames(path)
        return named_splits(_subsets("", partial(Bdd, path))) if known else {}
    in_split = path.parent.name == "100k"
    root = _root_above(path.parent) if in_split else path
    labels: dict[str, Path] = {}
    for folder in LABEL_FOLDERS:
        names = filter(LABEL_NAME.fullmatch, files.names_in(root / folder, [".json"]))
        for file in sorted((root / folder / name for name in names), key=_is_old_release):
            # COCO conversions often keep these names. They start with a brace.
            if (named := LABEL_NAME.fullmatch(file.name)) and files.head(file)[:1] != b"{":
                labels.setdefault(named[1].lower(), file)
    if in_split:
        return (
            named_splits(_subsets("", partial(Bdd, labels[path.name])))
            if path.name in labels
            else {}
        )
    images = files.subfolders(root / "images" / "100k")
    if not labels:
        if images and not files.holds(root, [".json", ".txt", ".xml"]):
            return named_splits(
                (f.name, BenchmarkImages(f, BDD_LABELS, root.parent)) for f in images
            )
        some = files.names_in(path, [".json"])[:MANY_FILES]
        loose = list(filter(_is_frames, (path / name for name in some)))
        labels = {file.stem if len(loose) > 1 else "": file for file in loose}
    bare = [(folder.name, Images(folder)) for folder in images if folder.name not in labels]
    subsets = [
        subset for split, file in labels.items() for subset in _subsets(split, partial(Bdd, file))
    ]
    return named_splits([*subsets, *bare]) if labels else {}
