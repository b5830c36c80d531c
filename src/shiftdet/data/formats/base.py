"""What the formats share: the reader's interface, split names and collecting boxes."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from shiftdet.data.dataset import ANY_CLASS, Dataset, Objects, build_table, fold
from shiftdet.data.findings import Finding
from shiftdet.errors import ShiftdetError

SPLIT_SPELLINGS = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}
USUAL_SPLITS = ("train", "val", "test")
LARGEST_FRACTION = 1.5  # A box may overshoot its image. Beyond this, the numbers are pixels.


class Reader(ABC):
    """One split of a data set on disk. Readers are frozen dataclasses: the repr keys the cache."""

    format: ClassVar[str]
    relative_boxes: ClassVar[bool] = False  # Whether boxes are fractions of the image's size.

    @abstractmethod
    def image_folders(self) -> list[Path]:
        """Where the images' names may start from, the likeliest first."""

    @abstractmethod
    def inputs(self) -> Iterable[Path]:
        """The files whose change makes a cached `read` stale."""

    @abstractmethod
    def read(self) -> Dataset:
        """Images and objects as the files state them; a size that they leave out is 0."""

    @abstractmethod
    def read_images(self) -> Dataset:
        """The images alone. It works whatever state the boxes are in."""

    def should_list_every_image(self) -> bool:
        """Whether an image that the labels do not list is an oversight, not another split's."""
        return False

    def require_sure_of(self, root: Path, name: str) -> None:  # noqa: B027
        """Refuse if the image `name`, found under `root`, might as well be another folder's."""

    def explain_absence(self, split: str) -> ShiftdetError | None:
        """Why a split that was asked for is not beside this one, if an archive would bring it."""
        return None


# Split name to reader. The name "" is the split that needs no naming.
Splits = dict[str, Reader]


def split_name(name: str) -> str:
    return "/".join(SPLIT_SPELLINGS.get(part, part) for part in fold(name).split("/"))


def is_split(name: str) -> bool:
    """Whether a folder is named like a split: `train`, `Valid`, `val2017`."""
    return split_name(name).rstrip("0123456789") in USUAL_SPLITS


def named_splits(readers: Iterable[tuple[str, Reader]]) -> Splits:
    """Splits under their usual names. Two that would share a name both stay within reach."""
    splits: Splits = {}
    for name, reader in readers:
        unique = split_name(name)
        while unique in splits:
            unique += "+"
        splits[unique] = reader
    return splits


def unlabelled(names: Sequence[str], findings: Iterable[Finding] = ()) -> Dataset:
    return Dataset(build_table(_storable(names)), findings=tuple(findings))


def _storable(names: Sequence[str]) -> Sequence[str]:
    try:
        "\n".join(names).encode()
    except UnicodeEncodeError as error:
        name = names[error.object.count("\n", 0, error.start)]
        raise ShiftdetError(f"The file name {name!a} is not valid UTF-8. Rename it.") from None
    return names


@dataclass(frozen=True)
class Box:
    name: str | None  # The class; None marks a region that is ignored for every class.
    corners: Sequence[float]  # x1, y1, x2, y2
    crowd: bool = False
    area: float = np.nan  # Unless the format states it, the area of the clipped box.


class Collector:
    """Builds a data set image by image, keeping boxes in flat arrays rather than as objects."""

    def __init__(self, classes: Iterable[str] = ()) -> None:
        self.declared = list(classes)
        self.labels = {name: label for label, name in enumerate(dict.fromkeys(self.declared))}
        self.names: list[str] = []
        self.sizes: list[tuple[int, int]] = []
        self.rows = array("d")
        self.findings: list[Finding] = []

    def add(self, name: str, boxes: Iterable[Box], size: tuple[int, int] = (0, 0)) -> None:
        for box in boxes:
            label = ANY_CLASS
            if box.name is not None:
                label = self.labels.setdefault(box.name, len(self.labels))
            crowd = box.crowd or box.name is None
            self.rows.extend((len(self.names), *box.corners, label, crowd, box.area))
        self.names.append(name)
        self.sizes.append(size)

    def finish(self) -> Dataset:
        rows = np.asarray(self.rows).reshape(-1, 8)
        with np.errstate(over="ignore"):  # Infinite boxes are dropped and counted later.
            boxes = rows[:, 1:5].astype(np.float32)
        objects = Objects(boxes, rows[:, 5].astype(np.int64), rows[:, 6] > 0, rows[:, 7])
        sizes = np.array(self.sizes, np.int32).reshape(-1, 2)
        table = build_table(_storable(self.names), sizes, rows[:, 0].astype(np.int64), objects)
        dataset = Dataset(table, tuple(self.labels), labelled=True, findings=tuple(self.findings))
        if self.declared:
            return dataset
        # With no list of classes, their order must not depend on which file came first.
        order = {name: label for label, name in enumerate(sorted(self.labels, key=fold))}
        return dataset.relabel(list(order), [order[name] for name in self.labels])
