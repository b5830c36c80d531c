"""Renaming, merging, ignoring and selecting classes, all by name."""

from collections.abc import Sequence

import numpy as np

from shiftdet.data.dataset import ANY_CLASS, Dataset, DataSettings, fold
from shiftdet.errors import ShiftdetError


def merge_classes(dataset: Dataset, settings: DataSettings) -> Dataset:
    """Apply `rename` and `ignore`. Names that differ only in case become one class."""
    renames = {fold(old): new for old, new in settings.rename.items()}
    ignored = {fold(name) for name in settings.ignore}
    labels_by_name: dict[str, int] = dict.fromkeys(ignored, ANY_CLASS)
    classes: list[str] = []
    labels = []
    for old in dataset.classes:
        name = old if fold(old) in ignored else renames.get(fold(old), old)
        if fold(name) not in labels_by_name:
            labels_by_name[fold(name)] = len(classes)
            classes.append(name.strip())
        labels.append(labels_by_name[fold(name)])
    return dataset.relabel(classes, labels)


def select_classes(dataset: Dataset, names: Sequence[str]) -> Dataset:
    """Relabel to `names`, refusing a data set that has none of them."""
    wanted = {fold(name) for name in names}
    if len(wanted) < len(names):
        raise ShiftdetError(f"data.classes names a class twice: {', '.join(names)}. Remove one.")
    if dataset.classes and wanted.isdisjoint(map(fold, dataset.classes)):
        raise ShiftdetError(
            f"{dataset.location} has none of the classes {', '.join(names)}. Its own are "
            f"{', '.join(dataset.classes)}. Correct the names in its list of classes, "
            "or train with the setting data.rename."
        )
    return dataset.with_classes(names)


def count_boxes(dataset: Dataset) -> dict[str, int]:
    """Objects in each class, ignore regions aside."""
    objects = dataset.all_objects
    counts = np.bincount(objects.labels[~objects.crowd], minlength=len(dataset.classes))
    return dict(zip(dataset.classes, counts.tolist(), strict=True))
