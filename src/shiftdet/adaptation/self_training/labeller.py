"""Learning from a large, finished model's labels of the target: DINO Teacher (Lavoie et al. 2025).

`training/labelling.py` runs that model once, before the first step.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from shiftdet.adaptation.term import Losses, Seen, Term, TermSettings
from shiftdet.detectors.detector import Detector
from shiftdet.errors import ShiftdetError
from shiftdet.settings import require, require_fractions


@dataclass(frozen=True, kw_only=True)
class LabellerSettings(TermSettings):
    """A finished model labels the target once, and the detector learns from those labels."""

    aligns: ClassVar[bool] = False

    start: float = 1 / 3  # the fraction of the run after which the term acts
    weights: str | None = None  # the labeller's run folder or weights file
    weight: float = 1.0  # of the detector's losses on those labels
    min_score: float = 0.0  # the least score of a label; 0 for the labeller's own thresholds
    doubt: float = 0.5  # weaker ones are ignore regions, down to this fraction of that score

    def __post_init__(self) -> None:
        require_fractions(self, "labeller", "min_score", "doubt")
        if self.weights is not None:  # workers do not start in the user's directory
            object.__setattr__(self, "weights", str(Path(self.weights).expanduser().absolute()))

    def model(self) -> Path:
        if self.weights is None:
            raise ShiftdetError(
                "The term 'labeller' needs a finished model, such as a run of dinov2_labeller. "
                "Name it with --set labeller.weights=RUN."
            )
        require(Path(self.weights).exists(), f"The labeller {self.weights} does not exist.")
        return Path(self.weights)

    def build(self, detector: Detector) -> Term:
        return ModelLabels("labeller", self.weight)


class ModelLabels(Term):
    """The detector's own losses, on the labels that a model gave the target."""

    def __init__(self, prefix: str, weight: float) -> None:
        super().__init__()
        self.prefix, self.weight = prefix, weight

    def forward(self, seen: Seen) -> Losses:
        detector, targets = seen.target.detector, seen.model_labels
        assert targets is not None, "The loader labels the target for this term."
        losses = detector.losses(detector.heads(seen.target.features, targets), targets)
        return Losses({f"{self.prefix}_{name}": self.weight * v for name, v in losses.items()})
