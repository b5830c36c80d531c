"""`shiftdet evaluate` and `shiftdet predict`, which need neither Ray nor MLflow."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any, TypedDict

from shiftdet.atomic import replacing
from shiftdet.data.dataset import Dataset
from shiftdet.data.domains import read_for_scoring
from shiftdet.data.files import DRAWING_SUFFIX
from shiftdet.data.findings import summarise
from shiftdet.data.images import read_picture
from shiftdet.data.reading import read_dataset
from shiftdet.errors import ShiftdetError
from shiftdet.evaluation.metrics import Scores, score
from shiftdet.evaluation.predictions import CONFIDENT, Prediction
from shiftdet.experiments.folders import FORMAT_VERSION
from shiftdet.experiments.labelling import inside, require_new_folder, write_coco
from shiftdet.experiments.terminal import say
from shiftdet.training.predictor import Predictor
from shiftdet.training.weights import load_predictor


class Detection(TypedDict):
    file_name: str
    category: str
    score: float
    bbox: list[float]  # x, y, width, height, in the pixels of the image as a viewer shows it


def evaluate(run: str | Path, data: str | Path) -> Scores | None:
    """Score a run folder or weights file on a data set. None if the data has no labels."""
    predictor = load_predictor(run)
    dataset, notes = read_for_scoring(data, predictor.classes, predictor.recipe.data)
    say(f"Weights: {predictor.origin}.", *notes)
    return score(dataset, list(predictor.predict(dataset))) if dataset.labelled else None


def scores_as_json(scores: Scores | None) -> dict[str, Any]:
    content = asdict(scores) if scores else {"map50": None, "per_class": {}}
    return {"format_version": FORMAT_VERSION, **content}


def predict(
    run: str | Path,
    images: str | Path,
    *,
    out: str | Path | IO[str] | None = None,
    draw: str | Path | None = None,
    coco: str | Path | None = None,
    min_score: float | None = None,
) -> list[Detection] | None:
    """Detect objects in an image, a folder or a data set.

    With `out`, the detections stream there as a JSON list; without, they are returned. `draw` is
    a folder for pictures, and `coco` one for a data set. Unless `min_score` is given, the list has
    every detection, as scoring needs, and those two have the confident ones.
    """
    if isinstance(out, str | Path):
        _refuse_overwrite(Path(out))
    if draw is not None and Path(draw).resolve() == Path(images).resolve():
        raise ShiftdetError(
            f"{draw} holds the images themselves. Choose another folder for --draw."
        )
    if coco is not None:
        require_new_folder(Path(coco))
    predictor = load_predictor(run)
    dataset = read_dataset(images, predictor.recipe.data, labels=False)
    say(*summarise(dataset.findings))
    detections: Iterable[Detection] = _detect(predictor, dataset, draw, min_score)
    if coco is not None:
        detections, least = list(detections), CONFIDENT if min_score is None else min_score
        confident = (found for found in detections if found["score"] >= least)
        write_coco(Path(coco), dataset, predictor.classes, confident)
    if out is None:
        return list(detections)
    if isinstance(out, str | Path):
        Path(out).parent.mkdir(parents=True, exist_ok=True)
        with replacing(Path(out)) as file:
            file.writelines(map(str.encode, _as_json(detections)))
    else:
        out.writelines(_as_json(detections))
    return None


def _detect(
    predictor: Predictor, dataset: Dataset, draw: str | Path | None, min_score: float | None
) -> Iterator[Detection]:
    for index, found in enumerate(predictor.predict(dataset)):
        name = dataset.file_name(index)
        if draw is not None:
            _draw(dataset, index, found, predictor.classes, Path(draw), min_score)
        yield from as_detections(found.above(min_score or 0), name, predictor.classes)


def as_detections(found: Prediction, name: str, classes: Sequence[str]) -> Iterator[Detection]:
    for (left, top, right, bottom), confidence, label in zip(
        found.boxes.tolist(), found.scores.tolist(), found.labels.tolist(), strict=True
    ):
        box = [left, top, right - left, bottom - top]
        yield Detection(file_name=name, category=classes[label], score=confidence, bbox=box)


def _draw(
    dataset: Dataset,
    index: int,
    found: Prediction,
    classes: tuple[str, ...],
    folder: Path,
    min_score: float | None,
) -> None:
    from shiftdet.report.drawing import draw_boxes  # loads matplotlib

    shown = found.above(CONFIDENT if min_score is None else min_score)
    image = read_picture(dataset.path(index))
    # The added suffix keeps a drawing from taking the place of any of the user's images.
    path = inside(folder, dataset.file_name(index) + DRAWING_SUFFIX)
    draw_boxes(image, shown.boxes, shown.labels, classes, shown.scores).save(path, quality=90)


def _as_json(detections: Iterable[Detection]) -> Iterator[str]:
    yield "["
    for index, detection in enumerate(detections):
        yield (",\n" if index else "\n") + json.dumps(detection)
    yield "\n]\n"


def _refuse_overwrite(out: Path) -> None:
    """Earlier detections may be replaced; an image or an annotation file may not."""
    if not out.exists():
        return
    if out.is_file():
        with out.open("rb") as file:
            if re.match(rb'\Z|\[\n(\]|\{"file_name")', file.read(16)):
                return
    raise ShiftdetError(f"{out} exists and is not a file of detections. Choose another --out.")
