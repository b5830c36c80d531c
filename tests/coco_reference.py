"""pycocotools as an oracle for the metrics, shared with the evaluation benchmark."""

import contextlib
import io

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

# Our name for each entry of COCOeval.stats that we report.
STATS = {
    "map": 0,
    "map50": 1,
    "map75": 2,
    "ap_small": 3,
    "ap_medium": 4,
    "ap_large": 5,
    "ar": 8,
    "ar_small": 9,
    "ar_medium": 10,
    "ar_large": 11,
}


def _rows(image, boxes, **columns):
    for row, (x1, y1, x2, y2) in enumerate(boxes.tolist()):
        fields = {name: column[row].item() for name, column in columns.items()}
        yield {"image_id": image, "bbox": [x1, y1, x2 - x1, y2 - y1], **fields}


def _index(images, classes, annotations):
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(images)],
        "categories": [{"id": label} for label in range(len(classes))],
        "annotations": [{**row, "id": number} for number, row in enumerate(annotations, 1)],
    }
    coco.createIndex()
    return coco


def load_into_pycocotools(truths, predictions, classes):
    """A COCOeval, not yet run. A region ignored for all classes becomes a crowd of each."""
    objects = [
        {**row, "category_id": label}
        for image, t in enumerate(truths)
        for row in _rows(image, t.boxes, category_id=t.labels, iscrowd=t.crowd, area=t.areas)
        for label in (range(len(classes)) if row["category_id"] < 0 else [row["category_id"]])
    ]
    found = [
        {**row, "area": row["bbox"][2] * row["bbox"][3]}
        for image, p in enumerate(predictions)
        for row in _rows(image, p.boxes, category_id=p.labels, score=p.scores)
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        indexed = [_index(len(truths), classes, rows) for rows in (objects, found)]
    return COCOeval(*indexed, "bbox")


def run_pycocotools(evaluation, classes):
    """The defined figures and the AP50 of each class, from 0 to 100."""
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    stats = evaluation.stats
    figures = {name: 100 * stats[place] for name, place in STATS.items() if stats[place] >= 0}
    ap50 = np.mean(evaluation.eval["precision"][0, :, :, 0, -1], axis=0)
    return figures, {name: 100 * ap for name, ap in zip(classes, ap50, strict=True) if ap >= 0}
