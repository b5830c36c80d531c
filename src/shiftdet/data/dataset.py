"""A data set in memory: one Arrow table with a row per image, whatever format it came from."""

import hashlib
import json
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from shiftdet.data.findings import Finding
from shiftdet.settings import merge, parse

ANY_CLASS = -1  # The label of a region that is ignored for every class.
DROP = -2  # In a relabelling: the boxes of this class are left out.

SCHEMA = pa.schema(
    {
        "file_name": pa.string(),
        "height": pa.int32(),
        "width": pa.int32(),
        "digest": pa.uint64(),
        "boxes": pa.list_(pa.list_(pa.float32(), 4)),
        "labels": pa.list_(pa.int64()),
        "crowd": pa.list_(pa.bool_()),
        "areas": pa.list_(pa.float64()),
    }
)


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """The recipe's `data` section. It applies to every data set of a run, in this order."""

    rename: dict[str, str] = field(default_factory=dict)  # Old to new; a shared new name merges.
    ignore: list[str] = field(default_factory=list)  # Classes whose boxes become ignore regions.
    classes: list[str] = field(default_factory=list)  # The classes to keep; empty keeps all.
    skip_bad_images: bool = False  # Leave out, with a note, images that would stop the run.

    def __post_init__(self) -> None:
        # Classes without a name go by their number, which a program may well give as one.
        vars(self).update(
            rename={str(old): str(new) for old, new in self.rename.items()},
            ignore=[str(name) for name in self.ignore],
            classes=[str(name) for name in self.classes],
        )


def data_settings(settings: Mapping[str, Any]) -> DataSettings:
    """The `data` section of a recipe's settings, whose keys may be dotted."""
    return parse(DataSettings, merge({}, settings).get("data", {}), "data")


@dataclass(frozen=True)
class Objects:
    """Boxes as x1, y1, x2, y2 in the pixels of the image as a viewer shows it.

    A `crowd` box is an ignore region for its class, or for every class if its label is -1.
    """

    boxes: np.ndarray  # float32 [n, 4]
    labels: np.ndarray  # int64 [n]
    crowd: np.ndarray  # bool [n]
    areas: np.ndarray  # float64 [n]

    @classmethod
    def of_boxes(cls, boxes: np.ndarray, labels: np.ndarray, crowd: np.ndarray) -> Objects:
        """Objects that fill their boxes."""
        return cls(boxes, labels, crowd, box_areas(boxes).astype(np.float64))

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray) -> Objects:
        """A copy of the objects that an index array or a mask selects."""
        return Objects(self.boxes[rows], self.labels[rows], self.crowd[rows], self.areas[rows])


NO_OBJECTS = Objects(
    np.empty((0, 4), np.float32), np.empty(0, np.int64), np.empty(0, bool), np.empty(0, np.float64)
)


def box_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def fold(name: str) -> str:
    """The form in which names are compared: case, outer spaces and Unicode form do not count."""
    return unicodedata.normalize("NFKC", name.strip()).casefold()


def evenly_spaced(length: int, count: int) -> list[int]:
    """Up to `count` of the first `length` indices, from end to end."""
    return np.linspace(0, length - 1, min(count, length), dtype=int).tolist()


def build_table(
    names: Sequence[str] | pa.ChunkedArray,
    sizes: np.ndarray | None = None,
    owners: np.ndarray | None = None,
    objects: Objects = NO_OBJECTS,
    digests: np.ndarray | None = None,
) -> pa.Table:
    """The table of images with these heights and widths; object k lies in image `owners[k]`."""
    sizes = np.zeros((len(names), 2), np.int32) if sizes is None else sizes
    owners = np.empty(0, np.int64) if owners is None else owners
    digests = np.zeros(len(names), np.uint64) if digests is None else digests
    if (np.diff(owners) < 0).any():
        objects = objects.take(np.argsort(owners, kind="stable"))
    offsets = pa.array(np.r_[0, np.bincount(owners, minlength=len(names)).cumsum()], pa.int32())
    boxes = pa.FixedSizeListArray.from_arrays(pa.array(objects.boxes.ravel(), pa.float32()), 4)
    lists = [
        pa.ListArray.from_arrays(offsets, values)
        for values in (boxes, objects.labels, objects.crowd, objects.areas)
    ]
    return pa.table([names, sizes[:, 0], sizes[:, 1], digests, *lists], schema=SCHEMA)


@dataclass(frozen=True, eq=False)
class Dataset:
    """Images under `root` and their objects. Pixels stay on disk."""

    table: pa.Table = field(repr=False)
    classes: tuple[str, ...] = ()
    labelled: bool = False
    findings: tuple[Finding, ...] = field(default=(), repr=False)
    root: Path = Path()
    location: str = ""  # As the user named it, with its split and so its fog level or subset.
    format: str = ""
    model_labelled: bool = False  # Whether the label files say that a model made them.
    stated_classes: tuple[str, ...] = ()  # As the files name them, before any setting applies.

    def __len__(self) -> int:
        return self.table.num_rows

    def __getstate__(self) -> dict[str, Any]:
        # The cached arrays are views of the table; pickling them would send it twice.
        return {part.name: getattr(self, part.name) for part in fields(self)}

    def file_name(self, index: int) -> str:
        return self.table["file_name"][index].as_py()

    def path(self, index: int) -> Path:
        return self.root / self.file_name(index)

    def size(self, index: int) -> tuple[int, int]:
        """Height and width as a viewer shows the image."""
        height, width = self.sizes[index].tolist()
        return height, width

    def objects(self, index: int) -> Objects:
        row = range(len(self))[index]
        return self.all_objects.take(np.arange(*np.searchsorted(self.owners, [row, row + 1])))

    @cached_property
    def sizes(self) -> np.ndarray:
        """Every image's height and width, [images, 2]."""
        return np.stack([self.table["height"].to_numpy(), self.table["width"].to_numpy()], axis=1)

    @property
    def median_size(self) -> tuple[int, int]:
        height, width = np.median(self.sizes, axis=0).astype(int).tolist()
        return height, width

    @cached_property
    def digests(self) -> np.ndarray:
        """A 64-bit hash of each image file's bytes."""
        return self.table["digest"].to_numpy()

    @cached_property
    def all_objects(self) -> Objects:
        """The objects of all images, in the images' order. Read-only."""
        boxes, *others = (
            self.table[name].combine_chunks().flatten()
            for name in ("boxes", "labels", "crowd", "areas")
        )
        return Objects(
            boxes.flatten().to_numpy().reshape(-1, 4),
            *(column.to_numpy(zero_copy_only=False) for column in others),
        )

    @cached_property
    def owners(self) -> np.ndarray:
        """The image of each of `all_objects`."""
        return self.table["labels"].combine_chunks().value_parent_indices().to_numpy()

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the images' bytes and of the labels. Moving or copying the data keeps it."""
        digest = hashlib.sha256(json.dumps(self.classes).encode())
        for array in (self.digests, self.owners, *vars(self.all_objects).values()):
            digest.update(array.tobytes())
        return digest.hexdigest()[:16]

    def with_objects(self, owners: np.ndarray, objects: Objects) -> Dataset:
        table = build_table(self.table["file_name"], self.sizes, owners, objects, self.digests)
        return replace(self, table=table)

    def with_findings(self, findings: Sequence[Finding]) -> Dataset:
        return replace(self, findings=(*self.findings, *findings))

    def where(self, keep: Sequence[bool]) -> Dataset:
        return replace(self, table=self.table.filter(pa.array(keep, pa.bool_())))

    def without_labels(self) -> Dataset:
        bare = self.with_objects(np.empty(0, np.int64), NO_OBJECTS)
        return replace(bare, classes=(), labelled=False, model_labelled=False, stated_classes=())

    def with_classes(self, names: Sequence[str]) -> Dataset:
        """Relabel to the order of `names`. Boxes of other classes are dropped and counted."""
        order = {fold(name): label for label, name in enumerate(names)}
        return self.relabel(names, [order.get(fold(name), DROP) for name in self.classes])

    def relabel(self, names: Sequence[str], new_labels: Sequence[int]) -> Dataset:
        """Give class k the label `new_labels[k]`: an index into `names`, ANY_CLASS or DROP."""
        if list(new_labels) == list(range(len(self.classes))):
            return replace(self, classes=tuple(names))
        old = self.all_objects
        labels = np.array([*new_labels, ANY_CLASS])[old.labels]  # -1 picks the last entry.
        dropped = [
            finding
            for label, name in enumerate(self.classes)
            if new_labels[label] == DROP
            for finding in self.tally(
                f"boxes dropped because '{name}' is not among the classes", old.labels == label
            )
        ]
        keep = labels != DROP
        new = replace(old, labels=labels, crowd=old.crowd | (labels == ANY_CLASS)).take(keep)
        relabelled = self.with_objects(self.owners[keep], new).with_findings(dropped)
        return replace(relabelled, classes=tuple(names))

    def tally(self, what: str, chosen: np.ndarray) -> list[Finding]:
        """A finding for each image that holds objects chosen by this mask over `all_objects`."""
        images, counts = np.unique(self.owners[chosen], return_counts=True)
        names = self.table["file_name"].take(images).to_pylist()
        return [
            Finding(what, name, count=n) for name, n in zip(names, counts.tolist(), strict=True)
        ]


@dataclass(frozen=True)
class Domains:
    """The data of one run. `target` never has labels; the others have the source's classes."""

    source: Dataset
    target: Dataset | None
    val: Dataset | None
    notes: tuple[str, ...] = ()
    labelled: Dataset | None = None  # target images whose labels may be learnt from
