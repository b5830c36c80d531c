"""Self-training: the moving average labels the target once, and the detector learns from that.

The labels are fixed, so crops can lie around them and no teacher runs in a step. They are not made
again: a model that has learnt its own false detections finds ever more of them.
`training/labelling.py` makes them.
"""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from shiftdet.adaptation.self_training.labeller import ModelLabels
from shiftdet.adaptation.term import Term, TermSettings
from shiftdet.detectors.detector import Detector
from shiftdet.settings import require_fractions, require_positive


@dataclass(frozen=True, kw_only=True)
class PseudoLabelSettings(TermSettings):
    """The model labels the target itself, late in the run, and learns from those labels."""

    aligns: ClassVar[bool] = False
    needs: ClassVar[tuple[str, ...]] = ("average",)

    start: float = 0.7  # the fraction of the run after which the term acts
    weight: float = 1.0  # of the detector's losses on those labels
    strictness: float = 1.15  # a label scores at least this many times its class's threshold
    doubt: float = 0.7  # weaker ones are ignore regions, down to this fraction of that score

    def __post_init__(self) -> None:
        require_fractions(self, "pseudo_labels", "doubt")
        require_positive(self, "pseudo_labels", "strictness")

    def build(self, detector: Detector) -> Term:
        return PseudoLabels("pseudo", self.weight)


class PseudoLabels(ModelLabels):
    """It holds the labels, so that a checkpoint has them."""

    labels: dict[str, Tensor] | None = None

    def get_extra_state(self) -> dict[str, Tensor] | None:
        return self.labels

    def set_extra_state(self, state: dict[str, Tensor] | None) -> None:
        self.labels = state
