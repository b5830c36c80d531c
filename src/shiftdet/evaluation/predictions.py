"""What a detector found in one image."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

CONFIDENT = 0.4  # the threshold of weights that store none
Thresholds = float | Sequence[float]  # one score for all classes, or one for each


@dataclass(frozen=True, eq=False)
class Prediction:
    """One image's detections, best first."""

    boxes: np.ndarray  # float32 [n, 4]: x1, y1, x2, y2 in the pixels that a viewer shows
    scores: np.ndarray  # [n], descending
    labels: np.ndarray  # int64 [n], indices into the class names

    def __post_init__(self) -> None:
        count = len(self.scores)
        if self.boxes.shape != (count, 4) or self.labels.shape != (count,):
            raise ValueError(
                f"Expected a box and a label for each of {count} scores, got boxes "
                f"{self.boxes.shape} and labels {self.labels.shape}."
            )

    def above(self, min_score: Thresholds) -> Prediction:
        """The detections that score at least `min_score`."""
        least = np.asarray(min_score, float)
        keep = self.scores >= (least[self.labels] if least.ndim else least)
        return Prediction(self.boxes[keep], self.scores[keep], self.labels[keep])
