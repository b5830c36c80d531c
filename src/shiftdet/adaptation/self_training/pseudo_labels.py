"""Self-training in rounds: the moving average labels the target, and the detector learns that.

The labels are fixed for a round, so crops can lie around them and no teacher runs in a step.
`training/labelling.py` makes them.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from shiftdet.adaptation.self_training.labeller import ModelLabels
from shiftdet.adaptation.term import Term, TermSettings
from shiftdet.detectors.detector import Detector
from shiftdet.settings import require_fractions, require_positive


@dataclass(frozen=True, kw_only=True)
class PseudoLabelSettings(TermSettings):
    """The model labels the target itself, a few times in the run, and learns from those labels."""

    aligns: ClassVar[bool] = False
    needs: ClassVar[tuple[str, ...]] = ("average",)

    start: float = 0.5  # the fraction of the run after which the term acts
    rounds: int = 3  # how many times the target is labelled
    weight: float = 1.0  # of the detector's losses on those labels
    doubt: float = 0.5  # detections from this fraction of their threshold on are ignore regions

    def __post_init__(self) -> None:
        require_positive(self, "pseudo_labels", "rounds")
        require_fractions(self, "pseudo_labels", "doubt")

    def labelling_steps(self, total: int) -> list[int]:
        """The steps with which a round begins."""
        first = math.floor(self.start * total)
        first += first / total < self.start  # as `Model.acting_terms` compares them
        steps = {first + (total - first) * number // self.rounds for number in range(self.rounds)}
        return sorted(steps - {total})

    def build(self, detector: Detector) -> Term:
        return PseudoLabels("pseudo", self.weight)


class PseudoLabels(ModelLabels):
    """It holds the round's labels, so that a checkpoint has them."""

    labels: dict[str, Tensor] | None = None

    def get_extra_state(self) -> dict[str, Tensor] | None:
        return self.labels

    def set_extra_state(self, state: dict[str, Tensor] | None) -> None:
        self.labels = state
