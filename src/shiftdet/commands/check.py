"""`shiftdet check`: what a data set holds, what is wrong with it, and how two differ."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from shiftdet.data import files
from shiftdet.data.classes import require_known_classes
from shiftdet.data.dataset import Dataset, DataSettings, data_settings, fold
from shiftdet.data.domains import MODEL_LABELLED, require_boxes, shared_images
from shiftdet.data.findings import Finding, by_kind, summarise
from shiftdet.data.formats.unread import UnreadLabels
from shiftdet.data.locating import parse_location
from shiftdet.data.reading import survey
from shiftdet.errors import ShiftdetError
from shiftdet.evaluation.matching import AREA_RANGES
from shiftdet.experiments.terminal import results, show_table
from shiftdet.paths import local_path
from shiftdet.settings import merge, require

SIZES = ("small", "medium", "large")
FILES_SHOWN = 10
NOTABLE_RATIO = 1.5  # Of two data sets' median object sides.


@dataclass(frozen=True)
class ClassCount:
    boxes: int
    by_size: dict[str, int]  # COCO's small, medium and large.
    median_side: float | None  # The root of the area, over the image's shorter side.


@dataclass(frozen=True)
class CheckResult:
    """`dataset` holds the usable images; its findings name all that was changed or left out."""

    dataset: Dataset
    classes: dict[str, ClassCount]
    other: CheckResult | None = None
    notes: tuple[str, ...] = ()  # How the two data sets differ.
    report: Path | None = None

    @property
    def ok(self) -> bool:
        """Whether `train`, with the same settings, accepts every image or may skip it."""
        sound = not any(finding.fatal for finding in self.dataset.findings)
        return sound and (self.other is None or self.other.ok)

    @property
    def totals(self) -> dict[str, int]:
        objects = self.dataset.all_objects
        return {
            "images": len(self.dataset),
            "boxes": sum(count.boxes for count in self.classes.values()),
            "ignore regions": int(objects.crowd.sum()),
            "empty images": len(self.dataset) - len(np.unique(self.dataset.owners[~objects.crowd])),
        }

    def to_json(self) -> dict[str, Any]:
        content = {
            "location": self.dataset.location,
            "format": self.dataset.format,
            "labelled": self.dataset.labelled,
            "model_labelled": self.dataset.model_labelled,
            "ok": self.ok,
            **{name.replace(" ", "_"): total for name, total in self.totals.items()},
            "classes": {name: count.boxes for name, count in self.classes.items()},
            "sizes": {name: count.by_size for name, count in self.classes.items()},
            "median_sides": {name: count.median_side for name, count in self.classes.items()},
            "fingerprint": self.dataset.fingerprint,
            "findings": [asdict(finding) for finding in self.dataset.findings],
        }
        if self.other:
            content |= {"other": self.other.to_json(), "differences": list(self.notes)}
        return content


def check(
    data: str | Path,
    other: str | Path | None = None,
    *,
    out: str | Path | None = None,
    settings: DataSettings | Mapping[str, Any] | None = None,
) -> CheckResult:
    """Validate `data` as `train` does its source, and compare it with `other`.

    `out` is a folder for `report.html`, which shows images with their boxes. `settings` may be
    dotted keys, as in `{"data.classes": ["car"]}`.
    """
    settings = _data_settings(settings)
    folder = None if out is None else local_path(out, "--out")
    result = _counted(survey(data, settings))
    second = None if other is None else _check_other(other, settings)
    datasets = [part.dataset for part in (result, second) if part]
    require_known_classes(settings, datasets)
    if result.dataset.labelled and result.ok:
        require_boxes(result.dataset, settings)
    if second is not None:
        shared = shared_images(result.dataset, second.dataset, str(other))
        notes = _differences(result, second)
        if shared:
            notes += (f"Warning: images in both data sets: {len(shared):,}.",)
        result = CheckResult(result.dataset.with_findings(shared), result.classes, second, notes)
    return result if folder is None else replace(result, report=_write_page(result, folder))


def show_check(result: CheckResult) -> None:
    """Print the result for a reader."""
    for part in _parts(result):
        dataset = part.dataset
        totals = [f"{total:,} {name}" for name, total in part.totals.items()]
        held = ", ".join(totals) if dataset.labelled else f"{totals[0]}, no labels"
        results.print(f"{dataset.location} ({dataset.format}): {held}", soft_wrap=True)
        if part.classes:
            header, *rows = _class_table(part)
            show_table(header, rows)
        for group in by_kind(dataset.findings).values():
            [line] = summarise(group, FILES_SHOWN)
            results.print(("Error: " if group[0].fatal else "Note: ") + line, soft_wrap=True)
        if dataset.model_labelled:
            results.print(f"Note: {MODEL_LABELLED}", soft_wrap=True)
        results.print()
    if table := _comparison_table(result):
        show_table(table[0], table[1:])
    closing = [*result.notes, "No errors." if result.ok else "Training would stop."]
    closing.append(
        f"Report: {result.report}" if result.report else "Add --out DIR to see the boxes drawn."
    )
    results.print("\n".join(closing), soft_wrap=True)


def _data_settings(settings: DataSettings | Mapping[str, Any] | None) -> DataSettings:
    if settings is None or isinstance(settings, DataSettings):
        return settings or DataSettings()
    for key in merge({}, settings):
        require(key == "data", f"`check` takes only the settings under 'data', not {key!r}.")
    return data_settings(settings)


def _parts(result: CheckResult) -> list[CheckResult]:
    return [result, result.other] if result.other else [result]


def _check_other(location: str | Path, settings: DataSettings) -> CheckResult:
    """The second data set may be a target, whose labels training never reads."""
    try:
        return _counted(survey(location, settings))
    except UnreadLabels as error:
        note = Finding("data that can serve only as a target", str(location), str(error))
        return _counted(survey(location, settings, labels=False).with_findings([note]))


def _counted(dataset: Dataset) -> CheckResult:
    objects = dataset.all_objects
    sides = np.sqrt(objects.areas) / dataset.sizes.min(axis=1)[dataset.owners]
    sizes = np.searchsorted(AREA_RANGES[2:, 0], objects.areas)
    counts = {}
    for label, name in enumerate(dataset.classes):
        rows = np.flatnonzero((objects.labels == label) & ~objects.crowd)
        by_size = dict(zip(SIZES, np.bincount(sizes[rows], minlength=3).tolist(), strict=True))
        median = float(np.median(sides[rows])) if len(rows) else None
        counts[name] = ClassCount(len(rows), by_size, median)
    return CheckResult(dataset, counts)


def _class_table(result: CheckResult) -> list[list[str]]:
    rows = [
        [name, *(f"{number:,}" for number in (count.boxes, *count.by_size.values()))]
        for name, count in result.classes.items()
    ]
    return [["class", "boxes", *SIZES], *rows]


def _matched(first: CheckResult, second: CheckResult) -> dict[str, list[ClassCount]]:
    """Each class of either data set with its counts in both; nothing unless both have labels."""
    if not (first.dataset.labelled and second.dataset.labelled):
        return {}
    spellings: dict[str, str] = {}
    for name in (*first.classes, *second.classes):
        spellings.setdefault(fold(name), name)
    sides = [{fold(name): count for name, count in r.classes.items()} for r in (first, second)]
    absent = ClassCount(0, {}, None)
    return {name: [side.get(key, absent) for side in sides] for key, name in spellings.items()}


def _comparison_table(result: CheckResult) -> list[list[str]]:
    rows = [
        [name, *(f"{count.boxes:,}" for count in pair)]
        + ["-" if count.median_side is None else f"{count.median_side:.1%}" for count in pair]
        for name, pair in (_matched(result, result.other) if result.other else {}).items()
    ]
    header = ["class", "boxes, first", "boxes, second", "median side, first", "median side, second"]
    return [header, *rows] if rows else []


def _differences(first: CheckResult, second: CheckResult) -> tuple[str, ...]:
    notes = []
    for name, (ours, theirs) in _matched(first, second).items():
        if ours.median_side and theirs.median_side:
            ratio = theirs.median_side / ours.median_side
            if max(ratio, 1 / ratio) >= NOTABLE_RATIO:
                notes.append(f"'{name}' objects are {ratio:.2g} times as large in the second.")
        elif ours.boxes or theirs.boxes:
            notes.append(f"'{name}' has boxes only in the {'first' if ours.boxes else 'second'}.")
    return tuple(notes)


def _write_page(result: CheckResult, folder: Path) -> Path:
    # Drawing needs matplotlib, which takes a second to import.
    from shiftdet.report.pages.check_page import TITLE, Section, write_check_page

    parts = _parts(result)
    for part in parts:
        for data in (part.dataset.root, parse_location(part.dataset.location)[0]):
            if folder.resolve().is_relative_to(data.resolve()):
                raise ShiftdetError(f"{folder} is inside the data at {data}. Choose another --out.")
    page = folder / "report.html"
    if folder.is_file() or (page.exists() and f"<title>{TITLE}".encode() not in files.head(page)):
        raise ShiftdetError(f"{folder} holds something else. Choose another --out.")
    sections = [Section(part.dataset, part.totals, _class_table(part)) for part in parts]
    write_check_page(folder, sections, _comparison_table(result), result.notes)
    return page
