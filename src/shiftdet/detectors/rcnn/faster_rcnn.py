"""Faster R-CNN (Ren et al. 2015), in the VGG16 form that adaptation papers share."""

from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shiftdet.data.batches import Targets
from shiftdet.detectors import boxes
from shiftdet.detectors.assignment import match_by_iou
from shiftdet.detectors.backbones.backbone import Backbone
from shiftdet.detectors.detector import Detector, DetectorSettings, initialise
from shiftdet.detectors.necks import LastStages, Pyramid
from shiftdet.detectors.rcnn.proposals import (
    AnchorScores,
    ProposalNetwork,
    ProposalSettings,
    propose,
)
from shiftdet.detectors.rcnn.roi_align import BINS, roi_align
from shiftdet.detectors.structures import (
    Detections,
    Features,
    Instances,
    as_targets,
    masked_mean,
    take,
)
from shiftdet.settings import require_fractions, require_positive

FOREGROUND_IOU = 0.5
DELTA_STDS = (0.1, 0.1, 0.2, 0.2)


@dataclass(frozen=True, kw_only=True)
class FasterRcnnSettings(DetectorSettings):
    """Faster R-CNN."""

    type: ClassVar[str] = "faster_rcnn"
    offers: ClassVar[tuple[str, ...]] = ("roi_head",)

    merged_stages: int = 1  # above 1, a pyramid merges the last stages into one finer level
    rpn: ProposalSettings = field(default_factory=ProposalSettings)
    rois: int = 256  # sampled from each labelled image, at most a quarter of them foreground
    head_width: int = 4096  # of the two hidden layers of the RoI head
    dropout: float = 0.5  # after each of those layers

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "detector", "merged_stages", "rois", "head_width")
        require_fractions(self, "detector", "dropout")

    def with_room_for(self, detections: int) -> Self:
        if detections <= self.max_detections:
            return self
        before, after = self.rpn.test_counts
        rpn = replace(
            self.rpn, test_counts=(max(before, 20 * detections), max(after, 2 * detections))
        )
        return replace(self, max_detections=detections, rpn=rpn)

    def build(self, backbone: Backbone, classes: int, input_size: int) -> FasterRcnn:
        return FasterRcnn(self, backbone, classes, input_size)


@dataclass(frozen=True)
class Regions:
    boxes: Tensor  # [B, R, 4]
    valid: Tensor  # [B, R]
    labels: Tensor | None = None  # [B, R], K for background
    assigned: Tensor | None = None  # [B, R, 4] the true box of each foreground region


@dataclass(frozen=True)
class RegionScores:
    vectors: Tensor  # [B, R, head_width], fc7
    logits: Tensor  # [B, R, K + 1], background last
    deltas: Tensor  # [B, R, K, 4]


@dataclass(frozen=True)
class FasterRcnnOutputs:
    anchors: AnchorScores
    regions: Regions
    scores: RegionScores


class FasterRcnn(Detector[FasterRcnnOutputs]):
    compiled = ("features", "score")
    settings: FasterRcnnSettings
    delta_stds: Tensor

    def __init__(
        self, settings: FasterRcnnSettings, backbone: Backbone, classes: int, input_size: int
    ) -> None:
        super().__init__(settings, backbone, classes, input_size)
        if settings.merged_stages > 1:
            pyramid = Pyramid(self.stage_shapes[-settings.merged_stages :], settings.width, 1)
            self.neck, self.level_shapes = pyramid, pyramid.shapes
        else:
            self.neck, self.level_shapes = LastStages(1), self.stage_shapes[-1:]
        channels, self.instance_width = self.level_shapes[0].channels, settings.head_width
        self.rpn = ProposalNetwork(settings.rpn, channels, self.pixel_scale, settings.assign_all)
        self.fc6, self.fc7 = _hidden_layers(backbone, channels, settings.head_width)
        self.context: nn.Module | None = None
        self._create_predictors(settings.head_width)
        self.register_buffer("delta_stds", torch.tensor(DELTA_STDS), persistent=False)

    def _create_predictors(self, inputs: int) -> None:
        self.classifier = nn.Linear(inputs, self.classes + 1)
        self.regressor = nn.Linear(inputs, self.classes * 4)
        initialise(self.classifier)
        initialise(self.regressor, std=0.001)

    def add_context(self, context: nn.Module, width: int) -> None:
        """Append `context(features)`, [B, width], to each RoI's vector before it is classified."""
        self.context = context
        self._create_predictors(self.instance_width + width)

    def heads(self, features: Features, targets: Targets | None) -> FasterRcnnOutputs:
        anchors = self.rpn(features.levels[0], features.sizes)
        if targets is None:
            regions = Regions(*propose(anchors, features.sizes, self.settings.rpn.test_counts))
        else:
            proposed = propose(anchors, features.sizes, self.settings.rpn.train_counts)
            regions = self._sample(*proposed, targets)
        return FasterRcnnOutputs(anchors, regions, self.score(features, regions.boxes))

    def score(self, features: Features, proposals: Tensor) -> RegionScores:
        """Classify and refine the given boxes [B, R, 4]."""
        vectors = roi_align(features.levels[0], proposals)
        for layer in (self.fc6, self.fc7):
            vectors = F.dropout(layer(vectors).relu(), self.settings.dropout, self.training)
        inputs = vectors
        if self.context is not None:
            context = self.context(features).to(vectors.dtype)[:, None]
            inputs = torch.cat([vectors, context.expand(-1, vectors.shape[1], -1)], dim=-1)
        deltas = self.regressor(inputs).float().unflatten(-1, (self.classes, 4))
        return RegionScores(vectors, self.classifier(inputs).float(), deltas)

    def _sample(self, proposals: Tensor, valid: Tensor, targets: Targets) -> Regions:
        proposals = torch.cat([proposals, targets.boxes], dim=1)
        valid = torch.cat([valid, targets.is_object], dim=1)
        matcher = match_by_iou(targets, proposals, valid)
        foreground = (matcher.scores >= FOREGROUND_IOU) & valid
        count = self.settings.rois
        background = ~foreground & ~matcher.ignored & valid
        chosen, filled = boxes.sample(foreground, background, count, quota=max(count // 4, 1))
        match = take(matcher.rows, chosen)
        is_foreground = take(foreground, chosen) & filled
        labels = take(targets.labels, match).masked_fill(~is_foreground, self.classes)
        return Regions(take(proposals, chosen), filled, labels, take(targets.boxes, match))

    def losses(self, outputs: FasterRcnnOutputs, targets: Targets) -> dict[str, Tensor]:
        """Eq. 3 of the CSDA paper."""
        regions, scores = outputs.regions, outputs.scores
        assert regions.labels is not None and regions.assigned is not None
        wrong_class = F.cross_entropy(scores.logits.mT, regions.labels, reduction="none")
        wanted = boxes.encode(regions.assigned, regions.boxes) / self.delta_stds
        deltas = deltas_of_class(scores.deltas, regions.labels)
        error = F.smooth_l1_loss(deltas, wanted, reduction="none").sum(dim=-1)
        return self.rpn.losses(outputs.anchors, targets) | {
            "roi_class": masked_mean(wrong_class, regions.valid),
            "roi_box": masked_mean(error * (regions.labels < self.classes), regions.valid),
        }

    def distillation_losses(
        self, features: Features, teacher: Self, taught: Features, min_score: float
    ) -> dict[str, Tensor]:
        """Both score the anchors and RoIs that the student samples around the pseudo-labels."""
        whole = teacher.heads(taught, None)
        targets = as_targets(teacher.detections(whole, taught.sizes), min_score)
        ours = self.heads(features, targets)

        chosen, filled, positive, _ = self.rpn.sample(ours.anchors, targets)
        objectness = F.binary_cross_entropy_with_logits(
            take(ours.anchors.logits, chosen),
            take(whole.anchors.logits, chosen).sigmoid(),
            reduction="none",
        )
        anchor_error = take(ours.anchors.deltas - whole.anchors.deltas, chosen).abs().mean(dim=-1)

        theirs = teacher.score(taught, ours.regions.boxes)
        wanted, labels = theirs.logits.softmax(dim=-1), theirs.logits.argmax(dim=-1)
        wrong = F.cross_entropy(ours.scores.logits.mT, wanted.mT, reduction="none")
        error = deltas_of_class(ours.scores.deltas - theirs.deltas, labels).abs().sum(dim=-1)
        return {
            "rpn_class": masked_mean(objectness, filled),
            "rpn_box": masked_mean(anchor_error, positive),
            "roi_class": masked_mean(wrong, ours.regions.valid),
            "roi_box": masked_mean(error * (labels < self.classes), ours.regions.valid),
        }

    def instances(self, outputs: FasterRcnnOutputs) -> Instances:
        regions, scores = outputs.regions, outputs.scores.logits.detach().softmax(dim=-1)[..., :-1]
        vectors = outputs.scores.vectors
        return Instances(vectors, regions.boxes, scores, regions.valid, regions.labels)

    def candidates(self, outputs: FasterRcnnOutputs) -> Detections:
        found = self.instances(outputs)
        refined = boxes.decode(outputs.scores.deltas * self.delta_stds, found.boxes[:, :, None])
        scores = found.scores * found.valid[..., None]
        labels = torch.arange(self.classes, device=scores.device).expand_as(scores)
        return Detections(refined.flatten(1, 2), scores.flatten(1), labels.flatten(1))


def deltas_of_class(deltas: Tensor, labels: Tensor) -> Tensor:
    """Each region's deltas [B, R, 4] for its label. Background gets the last class's."""
    index = labels.clamp(max=deltas.shape[2] - 1)[..., None, None].expand(-1, -1, 1, 4)
    return deltas.gather(2, index).squeeze(2)


def _hidden_layers(backbone: Backbone, channels: int, width: int) -> list[nn.Linear]:
    """fc6 and fc7, taken from the ImageNet classifier if it has them at this size, as VGG does."""
    given = backbone.hidden_layers
    if len(given) != 2 or given[0][0].shape != (width, channels, BINS, BINS):
        return [nn.Linear(BINS * BINS * channels, width), nn.Linear(width, width)]
    layers = []
    for kernel, bias in given:
        weight = kernel.permute(0, 3, 2, 1).flatten(1)  # in `roi_align`'s order
        layer = nn.Linear(weight.shape[1], width, device="meta")
        layer.weight, layer.bias = nn.Parameter(weight), nn.Parameter(bias)
        layers.append(layer)
    return layers
