"""FCOS (Tian et al. 2019), in the VGG16 form of EPM and SIGMA that the CSDA paper builds on."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import sigmoid_focal_loss

from shiftdet.data.batches import Targets
from shiftdet.detectors import boxes
from shiftdet.detectors.assignment import Matcher, in_blocks
from shiftdet.detectors.backbones.backbone import Backbone, BackboneSettings
from shiftdet.detectors.backbones.convolutional import ConvSettings
from shiftdet.detectors.detector import (
    CLASS_PRIOR,
    Detector,
    DetectorSettings,
    conv_tower,
    initialise,
)
from shiftdet.detectors.necks import Pyramid
from shiftdet.detectors.structures import (
    Detections,
    Features,
    Instances,
    at_most,
    flatten_map,
    masked_mean,
    take,
)
from shiftdet.settings import require, require_positive

CLASS_THRESHOLD = 0.05
FAR = 1e4  # pixels; further than a location lies from any box's centre
VGG_POOLS = ConvSettings(taps=("features.16", "features.23", "features.30"))


@dataclass(frozen=True, kw_only=True)
class FcosSettings(DetectorSettings):
    """FCOS, a one-stage detector without anchors."""

    type: ClassVar[str] = "fcos"

    backbone: BackboneSettings = VGG_POOLS
    published_size: int = 800
    nms_iou: float = 0.6
    merged_stages: int = 3  # the pyramid reads this many of the backbone's last stages
    level_limits: tuple[float, ...] = (64, 128, 256, 512)  # pixels between one level and the next
    # In strides of the finest level. The head sees every box grown by this on each side. At low
    # resolution 0.5 gives a location to the many boxes that would fall between two.
    box_margin: float = 0.0
    # In the same unit: only locations this near a box's centre take it. 0 is for no limit. With
    # few levels, a large object would otherwise have a hundred times a small one's locations.
    centre_radius: float = 0.0
    tower_depth: int = 4  # convolutions in each of the head's two towers
    candidates: int = 1000  # the most boxes that one level hands to NMS

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "detector", "merged_stages", "candidates")
        rising = list(self.level_limits) == sorted(set(self.level_limits))
        require(rising, "'detector.level_limits' must rise.")

    def with_room_for(self, detections: int) -> Self:
        if detections <= self.max_detections:
            return self
        candidates = max(self.candidates, 10 * detections)  # an object has about nine locations
        return replace(self, max_detections=detections, candidates=candidates)

    def build(self, backbone: Backbone, classes: int, input_size: int) -> Fcos:
        return Fcos(self, backbone, classes, input_size)


@dataclass(frozen=True)
class FcosOutputs:
    """One row for each of the N locations of all levels."""

    features: Features
    points: Tensor  # [N, 2]
    logits: Tensor  # [B, N, K]
    distances: Tensor  # [B, N, 4] to the left, top, right and bottom side, plus the margin
    centerness: Tensor  # [B, N] logits
    valid: Tensor  # [B, N] neither padding nor background inside an ignore region
    labels: Tensor | None = None  # [B, N], K for background
    assigned: Tensor | None = None  # [B, N, 4] the true box of each foreground location


class Fcos(Detector[FcosOutputs]):
    compiled = ("features", "dense")
    settings: FcosSettings

    def __init__(
        self, settings: FcosSettings, backbone: Backbone, classes: int, input_size: int
    ) -> None:
        super().__init__(settings, backbone, classes, input_size)
        width, levels = settings.width, len(settings.level_limits) + 1
        self.neck = pyramid = Pyramid(self.stage_shapes[-settings.merged_stages :], width, levels)
        self.level_shapes, self.instance_width = pyramid.shapes, width
        self.margin = settings.box_margin * pyramid.shapes[0].stride
        self.radius = settings.centre_radius * pyramid.shapes[0].stride
        self.class_tower = conv_tower(width, settings.tower_depth)
        self.box_tower = conv_tower(width, settings.tower_depth)
        self.classifier = nn.Conv2d(width, classes, 3, padding=1)
        self.regressor = nn.Conv2d(width, 5, 3, padding=1)  # four distances and centerness
        self.level_scales = nn.Parameter(torch.ones(levels))
        for part in (self.class_tower, self.box_tower, self.classifier, self.regressor):
            initialise(part)
        nn.init.constant_(self.classifier.get_parameter("bias"), CLASS_PRIOR)

    def dense(self, features: Features) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """The `points`, `logits`, `distances`, `centerness` and `valid` of the outputs."""
        logits, distances, centerness = [], [], []
        for level, scale in zip(features.levels, self.level_scales, strict=True):
            logits.append(flatten_map(self.classifier(self.class_tower(level.values))).float())
            raw = flatten_map(self.regressor(self.box_tower(level.values))).float()
            # In units of four strides, `raw` stays near zero, where bfloat16 is finest.
            exponent = (scale * raw[..., :4]).clamp(-20, 20)
            distances.append(4 * level.stride * exponent.exp())
            centerness.append(raw[..., 4])
        points = torch.cat([level.centres() for level in features.levels])
        valid = torch.cat([level.on_image(features.sizes) for level in features.levels], dim=1)
        return (
            points,
            torch.cat(logits, 1),
            torch.cat(distances, 1),
            torch.cat(centerness, 1),
            valid,
        )

    def heads(self, features: Features, targets: Targets | None) -> FcosOutputs:
        points, logits, distances, centerness, valid = self.dense(features)
        raw_outputs = logits, distances, centerness
        if targets is None:
            return FcosOutputs(features, points, *raw_outputs, valid)
        labels, assigned, ignored = self._assign(features, points, valid, targets)
        return FcosOutputs(features, points, *raw_outputs, valid & ~ignored, labels, assigned)

    def _assign(
        self, features: Features, points: Tensor, valid: Tensor, targets: Targets
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A location takes the smallest box that holds it and fits its level's range."""
        limits = [0, *(limit * self.pixel_scale for limit in self.settings.level_limits), math.inf]
        lengths = [level.values.shape[2] * level.values.shape[3] for level in features.levels]
        lowest, highest = (
            torch.cat([points.new_full((n,), end) for n, end in zip(lengths, ends, strict=True)])
            for ends in (limits[:-1], limits[1:])
        )
        x, y = points.T.contiguous()
        matcher = Matcher(valid)
        for block in in_blocks(targets, len(points)):
            x1, y1, x2, y2 = block.boxes[..., None].unbind(dim=2)
            left, top, right, bottom = x - x1, y - y1, x2 - x, y2 - y  # each [B, M, N]
            inside = left.minimum(right).minimum(top.minimum(bottom)) > -self.margin
            reach = left.maximum(right).maximum(top.maximum(bottom))
            at_level = (reach >= lowest) & (reach <= highest)
            off_centre = (left - right).abs().maximum((top - bottom).abs()) / 2
            fits = inside & at_level & block.is_object[..., None]
            if self.radius:
                fits &= off_centre < self.radius
            smallness = torch.where(fits, -boxes.areas(block.boxes)[..., None], -math.inf)
            matcher.add(smallness, (inside & block.is_ignored[..., None]).any(dim=1))
            if self.settings.assign_all:  # best at its level, then inside it, then near its centre
                matcher.add_choices(FAR * (2 * at_level + inside) - off_centre, block.is_object)
        positive = matcher.scores.isfinite()
        if self.settings.assign_all:
            positive = matcher.assign_all(positive)
        labels = take(targets.labels, matcher.rows).masked_fill(~positive, self.classes)
        return labels, take(targets.boxes, matcher.rows), matcher.ignored & ~positive

    def losses(self, outputs: FcosOutputs, targets: Targets) -> dict[str, Tensor]:
        """Eq. 5 of the CSDA paper."""
        assert outputs.labels is not None and outputs.assigned is not None
        positive = outputs.labels < self.classes
        wanted = outputs.labels[..., None] == torch.arange(self.classes, device=positive.device)
        focal = sigmoid_focal_loss(outputs.logits, wanted.float()).sum(dim=-1) * outputs.valid

        near, far = outputs.assigned.chunk(2, dim=-1)
        target = torch.cat([outputs.points - near, far - outputs.points], dim=-1)
        target = target + self.margin
        # A location that `assign_all` chose may lie outside its box, which then grows to hold it.
        target = torch.where(positive[..., None] & (target > 0), target, 1)
        near, far = target.chunk(2, dim=-1)
        centerness = (near.minimum(far) / near.maximum(far)).prod(dim=-1).sqrt() * positive

        overlap = iou_loss(outputs.distances, target)
        off_centre = F.binary_cross_entropy_with_logits(
            outputs.centerness, centerness, reduction="none"
        )
        return {
            "class": focal.sum() / (positive.sum() + len(positive)),
            "box": (overlap * centerness).sum() / centerness.sum().clamp(min=1e-6),
            "centerness": masked_mean(off_centre, positive),
        }

    def distillation_losses(
        self, features: Features, teacher: Self, taught: Features, min_score: float
    ) -> dict[str, Tensor]:
        """The same three, with each location as much foreground as the teacher believes.

        Thresholded labels would teach that the objects which the teacher misses are background.
        """
        ours, theirs = self.heads(features, None), teacher.heads(taught, None)
        wanted = theirs.logits.sigmoid()
        foreground = wanted.amax(dim=-1).square() * theirs.valid
        # The quality focal loss (Li et al. 2020), which is the focal loss for soft labels.
        wrong = F.binary_cross_entropy_with_logits(ours.logits, wanted, reduction="none")
        focal = (wrong * (ours.logits.sigmoid() - wanted).square()).sum(dim=-1) * theirs.valid
        centerness = theirs.centerness.sigmoid()
        off_centre = F.binary_cross_entropy_with_logits(
            ours.centerness, centerness, reduction="none"
        )
        overlap = iou_loss(ours.distances, theirs.distances)
        count = foreground.sum() + len(foreground)
        return {
            "class": focal.sum() / count,
            "box": (overlap * foreground * centerness).sum() / count,
            "centerness": (off_centre * foreground).sum() / count,
        }

    def _predicted_boxes(self, outputs: FcosOutputs) -> Tensor:
        near, far = (outputs.distances.detach() - self.margin).chunk(2, dim=-1)
        return torch.cat([outputs.points - near, outputs.points + far], dim=-1)

    def instances(self, outputs: FcosOutputs) -> Instances:
        found = self._predicted_boxes(outputs)
        if outputs.labels is not None and outputs.assigned is not None:
            found = torch.where((outputs.labels < self.classes)[..., None], outputs.assigned, found)
        vectors = torch.cat([flatten_map(level.values) for level in outputs.features.levels], dim=1)
        scores = outputs.logits.detach().sigmoid()
        return Instances(vectors, found, scores, outputs.valid, outputs.labels)

    def candidates(self, outputs: FcosOutputs) -> Detections:
        classes = outputs.logits.sigmoid()
        kept = (classes > CLASS_THRESHOLD) & outputs.valid[..., None]
        scores = ((classes * outputs.centerness.sigmoid()[..., None]).sqrt() * kept).flatten(1)
        best, start = [], 0
        for level in outputs.features.levels:
            length = level.values.shape[2] * level.values.shape[3] * self.classes
            count = at_most(self.settings.candidates, length)
            best.append(start + scores[:, start : start + length].topk(count).indices)
            start += length
        chosen = torch.cat(best, dim=1)
        found = take(self._predicted_boxes(outputs), chosen // self.classes)
        return Detections(found, take(scores, chosen), chosen % self.classes)


def iou_loss(distances: Tensor, wanted: Tensor) -> Tensor:
    """-log IoU of two boxes around each location, given by their distances from it."""
    shared = _area_from_distances(distances.minimum(wanted))
    union = _area_from_distances(distances) + _area_from_distances(wanted) - shared
    return -((shared + 1) / (union + 1)).log()


def _area_from_distances(distances: Tensor) -> Tensor:
    left, top, right, bottom = distances.unbind(dim=-1)
    return (left + right) * (top + bottom)
