"""The source, target and validation data of a run, read and checked before it starts."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from shiftdet.data.classes import count_boxes, select_classes
from shiftdet.data.dataset import Dataset, DataSettings, Domains
from shiftdet.data.findings import Finding, summarise
from shiftdet.data.formats.folder import UNKNOWN_LABELS
from shiftdet.data.locating import KNOWN_FORMATS
from shiftdet.data.reading import read_dataset
from shiftdet.errors import ShiftdetError


def read_domains(
    source: str | Path,
    target: str | Path | None,
    val: str | Path | None,
    settings: DataSettings | None = None,
) -> Domains:
    """Read and validate a run's data. The target's boxes are never read."""
    source_data = _read_source(source, settings or DataSettings())
    notes = _notes("source", source_data)
    target_data = val_data = None
    if target is not None:
        target_data = read_dataset(target, settings, labels=False)
        notes += _notes("target", target_data)
    if val is not None:
        val_data, val_notes = read_for_scoring(val, source_data.classes, settings)
        notes += val_notes if val_data.labelled else (*val_notes, "val: no labels, so no AP")
        for role, seen in (("source", source_data), ("target", target_data)):
            if seen is not None:
                shared = summarise(shared_images(val_data, seen, f"the {role}"))
                notes += tuple(f"val: {line}" for line in shared)
    # The notes carry the findings from here on, and every worker is sent these data sets.
    source_data = replace(source_data, findings=())
    return Domains(source_data, target_data, val_data, notes)


def read_for_scoring(
    location: str | Path, classes: Sequence[str], settings: DataSettings | None = None
) -> tuple[Dataset, tuple[str, ...]]:
    """A data set relabelled to a model's classes, and notes on what that changed."""
    dataset = select_classes(read_dataset(location, settings), classes)
    # A stray text file is too common to stop for. It still gets its note.
    _refuse_unknown_labels(dataset, pardoned=(".txt",))
    return dataset, _notes("val", dataset)


def shared_images(dataset: Dataset, other: Dataset, other_name: str) -> list[Finding]:
    """A finding for each image whose bytes are also an image of `other`, under any name."""
    rows = dict(zip(other.digests.tolist(), range(len(other)), strict=True))
    return [
        Finding(
            f"images that are also in {other_name}",
            dataset.file_name(row),
            f"as {other.file_name(rows[int(dataset.digests[row])])}",
        )
        for row in np.flatnonzero(np.isin(dataset.digests, other.digests)).tolist()
    ]


def _read_source(location: str | Path, settings: DataSettings) -> Dataset:
    dataset = read_dataset(location, settings)
    _refuse_unknown_labels(dataset)
    if not dataset.labelled:
        raise ShiftdetError(
            f"The source {location} has images but no labels. shiftdet reads {KNOWN_FORMATS}. "
            "Name the folder that holds both images and labels, or the label file."
        )
    counts = count_boxes(dataset)
    if not any(counts.values()):
        changes = "".join(f" It has {line}." for line in summarise(dataset.findings))
        raise ShiftdetError(
            f"The source {location} has no boxes to learn from.{changes} Check its labels."
        )
    if absent := [name for name in settings.classes if not counts[name]]:
        raise ShiftdetError(
            f"data.classes names {', '.join(absent)}, of which the source {location} has no box. "
            f"`shiftdet check {location}` lists its classes."
        )
    return dataset


def _refuse_unknown_labels(dataset: Dataset, pardoned: tuple[str, ...] = ()) -> None:
    """Labels that cannot be read must not pass for no labels."""
    suspects = (finding for finding in dataset.findings if finding.what == UNKNOWN_LABELS)
    if unknown := summarise(f for f in suspects if not f.file.endswith(pardoned)):
        raise ShiftdetError(
            f"{dataset.location} has {unknown[0]}. shiftdet reads {KNOWN_FORMATS}. Export the "
            "labels as one of these or, if there are none, name a folder of images alone."
        )


def _notes(role: str, dataset: Dataset) -> tuple[str, ...]:
    lines = summarise(dataset.findings)
    empty = [name for name, count in count_boxes(dataset).items() if not count]
    if dataset.labelled and empty:
        lines.append(f"classes with no boxes: {', '.join(empty)}")
    return tuple(f"{role}: {line}" for line in lines)
