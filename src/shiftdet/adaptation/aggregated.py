"""MAF's aggregated proposal alignment, behind a weighted gradient reversal (He and Zhang 2019)."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from shiftdet.adaptation.adversarial import domain_loss, reverse_gradient
from shiftdet.adaptation.instance import instance_discriminator
from shiftdet.adaptation.term import Losses, Seen, Term, TermSettings
from shiftdet.detectors.detector import Detector
from shiftdet.detectors.faster_rcnn import FasterRcnnOutputs


@dataclass(frozen=True, kw_only=True)
class AggregatedSettings(TermSettings):
    detectors: ClassVar[tuple[str, ...]] = ("faster_rcnn",)

    weight: float = 0.1  # of the mean over the two domains
    reversal: float = 0.3  # times the probability that the discriminator gives the true domain
    lr_factor: float = 10.0

    def build(self, detector: Detector) -> Term:
        return AggregatedAlignment(self, detector)


class AggregatedAlignment(Term):
    def __init__(self, settings: AggregatedSettings, detector: Detector) -> None:
        super().__init__()
        self.settings, self.lr_factor = settings, settings.lr_factor
        inputs = detector.instance_width + (detector.classes + 1) + 4 * detector.classes
        self.discriminator = instance_discriminator(inputs, detector.width)

    def forward(self, seen: Seen) -> Losses:
        total = self.loss(seen.source.outputs, True) + self.loss(seen.target.outputs, False)
        return Losses(alignment={"aggregated": self.settings.weight * total / 2})

    def loss(self, outputs: FasterRcnnOutputs, is_source: bool) -> Tensor:
        scores = outputs.scores
        parts = (scores.vectors, scores.logits.softmax(dim=-1), scores.deltas.flatten(2))
        proposals = torch.cat([part.to(scores.vectors.dtype) for part in parts], dim=-1)
        with torch.no_grad():
            first = self.discriminator(proposals).float()
        recognised = (first if is_source else -first).sigmoid()
        reversed_proposals = reverse_gradient(proposals, self.settings.reversal * recognised)
        return domain_loss(self.discriminator(reversed_proposals), is_source, outputs.regions.valid)
