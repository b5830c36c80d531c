"""CSDA's graph nodes: labelled and pseudo-labelled instances of both domains, in one space."""

from dataclasses import dataclass, fields

import torch
from torch import Tensor, nn

from shiftdet.adaptation.adversarial import mlp
from shiftdet.adaptation.term import Losses, Seen, Term, TermSettings
from shiftdet.detectors import boxes
from shiftdet.detectors.detector import Detector
from shiftdet.detectors.structures import Instances, masked_mean
from shiftdet.settings import require, require_fractions, require_positive

SIZES = ("small", "medium", "large")
FOREGROUND_PER_BACKGROUND = 8


@dataclass(frozen=True, kw_only=True)
class NodeSettings(TermSettings):
    """CSDA's sampling of graph nodes from both domains."""

    count: int = 256  # at most, from each domain of a micro-batch
    foreground_score: float = 0.5  # a target instance above it takes its best class as its label
    background_score: float = 0.05  # one with every class below it is background
    size_limits: tuple[float, float] = (32, 96)  # pixels, as the square root of a box's area

    def __post_init__(self) -> None:
        require_positive(self, "nodes", "count", "size_limits")
        require_fractions(self, "nodes", "foreground_score", "background_score")
        require(self.size_limits[0] < self.size_limits[1], "'nodes.size_limits' must rise.")

    def build(self, detector: Detector) -> Term:
        return NodeSampler(self, detector)


@dataclass(frozen=True)
class Nodes:
    """n source rows, then the target's. Unfilled rows are masked, and never affect the others."""

    vectors: Tensor  # [N, width]
    boxes: Tensor  # [N, 4] in pixels of the published resolution
    labels: Tensor  # [N], K for background
    sizes: Tensor  # [N] index into SIZES, -1 for background and unfilled rows
    valid: Tensor  # [N]

    def __add__(self, other: Nodes) -> Nodes:
        names = (field.name for field in fields(self))
        return Nodes(*(torch.cat([getattr(self, name), getattr(other, name)]) for name in names))


class NodeSampler(Term):
    """Leaves the source's and the target's `Nodes` in `seen.shared["nodes"]`. It has no loss."""

    def __init__(self, settings: NodeSettings, detector: Detector) -> None:
        super().__init__()
        self.settings = settings
        self.classes, self.pixel_scale = detector.classes, detector.pixel_scale
        self.projector = mlp([detector.instance_width, detector.width, detector.width], norm=True)
        self.projector.append(nn.LayerNorm(detector.width, elementwise_affine=False))

    def forward(self, seen: Seen) -> Losses:
        source = self.sample(seen.source.instances, seen.source.instances.valid)
        # Without source nodes there is nothing to align to, so the target gives none either.
        target = self.sample(
            seen.target.instances, seen.target.instances.valid & source.valid.any()
        )
        seen.shared["nodes"] = (source, target)
        counts = {
            f"nodes/{domain}_{name}": (nodes.sizes == size).sum()
            for domain, nodes in (("source", source), ("target", target))
            for size, name in enumerate(SIZES)
        }
        return Losses(figures=counts)

    def sample(self, instances: Instances, usable: Tensor) -> Nodes:
        labels, usable = instances.labels, usable.flatten()
        if labels is None:
            best, labels = instances.scores.max(dim=-1)
            is_object = best > self.settings.foreground_score
            usable = usable & (is_object | (best < self.settings.background_score)).flatten()
            labels = labels.masked_fill(~is_object, self.classes)
        labels = labels.flatten()
        foreground, background = usable & (labels < self.classes), usable & (labels == self.classes)

        count = self.settings.count
        quota = count - count // (FOREGROUND_PER_BACKGROUND + 1)
        (chosen,), (filled,) = boxes.sample(foreground[None], background[None], count, quota)
        is_foreground = foreground[chosen] & filled
        objects = is_foreground.sum()
        place = torch.arange(len(chosen), device=chosen.device)  # the foreground comes first
        valid = filled & (place < objects + objects // FOREGROUND_PER_BACKGROUND)

        found = instances.boxes.flatten(0, 1)[chosen] / self.pixel_scale
        small, medium = (boxes.areas(found) > limit**2 for limit in self.settings.size_limits)
        sizes = torch.where(is_foreground, small.long() + medium, -1)
        vectors = self.projector(instances.features.flatten(0, 1).index_select(0, chosen))
        return Nodes(vectors.float(), found, labels[chosen], sizes, valid)


class NodeClassifier(nn.Module):
    """Two linear layers and their cross-entropy (Eq. 9 of the CSDA paper), as a mean."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.layers = mlp([width, 2 * width, classes])

    def forward(self, vectors: Tensor, labels: Tensor, valid: Tensor) -> Tensor:
        logits = self.layers(vectors).float()
        loss = nn.functional.cross_entropy(logits, labels.clamp(min=0), reduction="none")
        return masked_mean(loss, valid)
