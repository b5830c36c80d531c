"""A light one-stage detector that learns from small crops and predicts on whole images.

No layer's statistics span the image, so a crop, a tile and a whole image give the same answer.
Its class score is also its estimate of the box's quality (Li et al. 2020).
"""

from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from timm.layers import LayerNorm2d
from torch import Tensor, nn
from torch.nn import functional as F

from shiftdet.data.batches import Targets
from shiftdet.detectors.assignment import in_blocks
from shiftdet.detectors.backbones.backbone import Backbone, BackboneSettings
from shiftdet.detectors.backbones.convolutional import RESNET_50
from shiftdet.detectors.dense.task_aligned import Assignment, assign, at, paired_ious
from shiftdet.detectors.detector import CLASS_PRIOR, Detector, DetectorSettings, initialise
from shiftdet.detectors.necks import Pyramid
from shiftdet.detectors.structures import (
    Detections,
    Features,
    Instances,
    at_most,
    flatten_map,
    take,
)
from shiftdet.settings import require_positive

BOX_WEIGHT = 2.0
PRIOR_SIDE = 3.0  # strides: the box that a location predicts at the start
CANDIDATES_PER_DETECTION = 6  # that go into NMS


@dataclass(frozen=True, kw_only=True)
class DenseSettings(DetectorSettings):
    """A light one-stage detector with task-aligned assignment. It is what `adapt` plans with."""

    type: ClassVar[str] = "dense"

    backbone: BackboneSettings = RESNET_50
    width: int = 128
    nms_iou: float = 0.5
    merged_stages: int = 2  # the pyramid reads this many of the backbone's last stages
    levels: int = 2  # that predict boxes, from the finest of those stages on
    depth: int = 1  # 3x3 convolutions on each level

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "detector", "merged_stages", "levels", "depth")

    def build(self, backbone: Backbone, classes: int, input_size: int) -> Dense:
        return Dense(self, backbone, classes, input_size)


@dataclass(frozen=True)
class DenseOutputs:
    """One row for each of the N locations of all levels."""

    features: Features
    logits: Tensor  # [B, N, K]
    boxes: Tensor  # [B, N, 4]
    valid: Tensor  # [B, N] neither padding nor background inside an ignore region
    assignment: Assignment | None = None
    wanted: Tensor | None = None  # [B, N, K] the scores to predict


class Dense(Detector[DenseOutputs]):
    compiled = ("features", "dense")
    settings: DenseSettings

    def __init__(
        self, settings: DenseSettings, backbone: Backbone, classes: int, input_size: int
    ) -> None:
        super().__init__(settings, backbone, classes, input_size)
        stages, width = self.stage_shapes[-settings.merged_stages :], settings.width
        self.neck = pyramid = Pyramid(stages, width, settings.levels)
        self.level_shapes, self.instance_width = pyramid.shapes, width
        self.towers = nn.ModuleList(_tower(width, settings.depth) for _ in pyramid.shapes)
        self.output = nn.Conv2d(width, classes + 4, 1)
        initialise(self.output)

    def dense(self, features: Features) -> tuple[Tensor, Tensor]:
        """Every location's logits and box."""
        logits, found = [], []
        for tower, level in zip(self.towers, features.levels, strict=True):
            raw = flatten_map(self.output(tower(level.values))).float()
            classes, shift, growth = raw.split([self.classes, 2, 2], dim=-1)
            # The priors are added in float32, so `raw` stays near zero, where bfloat16 is finest.
            centres = level.centres() + level.stride * shift
            halves = PRIOR_SIDE / 2 * level.stride * growth.clamp(-6, 6).exp()
            found.append(torch.cat([centres - halves, centres + halves], dim=-1))
            logits.append(classes + CLASS_PRIOR)
        return torch.cat(logits, dim=1), torch.cat(found, dim=1)

    def heads(self, features: Features, targets: Targets | None) -> DenseOutputs:
        logits, found = self.dense(features)
        valid = torch.cat([level.on_image(features.sizes) for level in features.levels], dim=1)
        if targets is None:
            return DenseOutputs(features, logits, found, valid)
        assignment = assign(features.levels, logits, found, targets)
        places = assignment.locations * self.classes + targets.labels[..., None]
        wanted = torch.zeros_like(logits)
        wanted.flatten(1).scatter_reduce_(
            1, places.flatten(1), assignment.quality.flatten(1), "amax"
        )
        valid = (valid & ~_ignored(features, targets)) | (wanted.amax(dim=-1) > 0)
        return DenseOutputs(features, logits, found, valid, assignment, wanted)

    def losses(self, outputs: DenseOutputs, targets: Targets) -> dict[str, Tensor]:
        assert outputs.assignment is not None and outputs.wanted is not None
        locations, quality = outputs.assignment.locations, outputs.assignment.quality
        _, overlap = paired_ious(at(outputs.boxes, locations), targets.boxes[:, :, None])
        return _losses(outputs, outputs.wanted, overlap, quality)

    def distillation_losses(
        self, features: Features, teacher: Self, taught: Features, min_score: float
    ) -> dict[str, Tensor]:
        """The supervised losses, with the teacher's scores and boxes as the labels."""
        ours, theirs = self.heads(features, None), teacher.heads(taught, None)
        wanted = theirs.logits.sigmoid()
        _, overlap = paired_ious(ours.boxes, theirs.boxes)
        return _losses(ours, wanted, overlap, wanted.amax(dim=-1).square() * ours.valid)

    def instances(self, outputs: DenseOutputs) -> Instances:
        vectors = torch.cat([flatten_map(level.values) for level in outputs.features.levels], dim=1)
        labels = None
        if outputs.wanted is not None:
            quality, labels = outputs.wanted.max(dim=-1)
            labels = labels.masked_fill(quality == 0, self.classes)
        scores = outputs.logits.detach().sigmoid()
        return Instances(vectors, outputs.boxes.detach(), scores, outputs.valid, labels)

    def candidates(self, outputs: DenseOutputs) -> Detections:
        logits, labels = outputs.logits.max(dim=-1)
        scores = logits.sigmoid() * outputs.valid
        count = CANDIDATES_PER_DETECTION * self.settings.max_detections
        best = scores.topk(at_most(count, scores.shape[1]))
        found, labels = (take(values, best.indices) for values in (outputs.boxes, labels))
        return Detections(found, best.values, labels)


def _tower(width: int, depth: int) -> nn.Sequential:
    """The pyramid's output convolution is its first. The norm is over one location's channels."""
    tower = nn.Sequential(LayerNorm2d(width), nn.ReLU(inplace=True))
    for _ in range(depth - 1):
        conv = nn.Conv2d(width, width, 3, padding=1)
        nn.init.kaiming_normal_(conv.weight)
        tower.extend([conv, LayerNorm2d(width), nn.ReLU(inplace=True)])
    return tower


def _ignored(features: Features, targets: Targets) -> Tensor:
    """[B, N] whether a location lies in an ignore region."""
    x, y = torch.cat([level.centres() for level in features.levels]).T.contiguous()
    margin, ignored = features.levels[0].stride / 2, []  # so that the thinnest covers some
    for block in in_blocks(targets, len(x)):
        x1, y1, x2, y2 = block.boxes[..., None].unbind(dim=2)
        depth = (x - x1).minimum(x2 - x).minimum((y - y1).minimum(y2 - y))
        ignored.append(((depth >= -margin) & block.is_ignored[..., None]).any(dim=1))
    return torch.stack(ignored).any(dim=0)


def _losses(
    outputs: DenseOutputs, wanted: Tensor, overlap: Tensor, weights: Tensor
) -> dict[str, Tensor]:
    """The quality focal loss (Li et al. 2020, Eq. 2), and the weighted generalised IoU loss."""
    wrong = F.binary_cross_entropy_with_logits(outputs.logits, wanted, reduction="none")
    focal = (wrong * (outputs.logits.sigmoid() - wanted).square()).sum(dim=-1)
    count = weights.sum().clamp(min=2)
    return {
        "class": (focal * outputs.valid).sum() / count,
        "box": BOX_WEIGHT * ((1 - overlap) * weights).sum() / count,
    }
