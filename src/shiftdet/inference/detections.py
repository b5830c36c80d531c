"""Detections as users get them: one record for each box."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NotRequired, TypedDict

import numpy as np

from shiftdet.evaluation.predictions import Prediction, Thresholds

NOTHING = Prediction(np.empty((0, 4), np.float32), np.empty(0, np.float32), np.empty(0, np.int64))


class Detection(TypedDict):
    file_name: str
    category: str
    score: float
    bbox: list[float]  # x, y, width, height, in the pixels of the image as a viewer shows it
    frame: NotRequired[int]  # of a video, from 0
    time: NotRequired[float]  # in seconds


@dataclass(frozen=True)
class Result:
    """What came of one image, or of one frame of a video."""

    file_name: str
    found: Prediction = NOTHING
    height: int = 0
    width: int = 0
    frame: int | None = None
    time: float | None = None
    error: str | None = None  # why the file, or the rest of a video, could not be read

    def above(self, min_score: Thresholds) -> Result:
        return replace(self, found=self.found.above(min_score))

    def detections(self, classes: Sequence[str]) -> Iterator[Detection]:
        found = self.found
        for box, score, label in zip(
            as_xywh(found.boxes).tolist(), found.scores.tolist(), found.labels.tolist(), strict=True
        ):
            row = Detection(
                file_name=self.file_name, category=classes[label], score=score, bbox=box
            )
            if self.frame is not None and self.time is not None:
                row["frame"], row["time"] = self.frame, self.time
            yield row


def as_xywh(boxes: np.ndarray) -> np.ndarray:
    """In float64, so that x plus width gives the corner back exactly."""
    sized = boxes.astype(np.float64)
    sized[:, 2:] -= sized[:, :2]
    return sized
