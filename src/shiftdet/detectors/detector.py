"""What every detector offers to the training step and to loss terms."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import batched_nms

from shiftdet.data.batches import PADDING_GREY, Batch, Targets
from shiftdet.detectors import boxes
from shiftdet.detectors.backbones.backbone import Backbone, BackboneSettings
from shiftdet.detectors.backbones.convolutional import ConvSettings
from shiftdet.detectors.structures import Detections, Features, Instances, MapShape, as_targets
from shiftdet.settings import require, require_fractions, require_positive

CLASS_PRIOR = math.log(0.01 / 0.99)  # the logit at which a focal loss's classifier starts


@dataclass(frozen=True, kw_only=True)
class DetectorSettings(ABC):
    type: ClassVar[str]  # its name in a recipe, as `detector.type`
    offers: ClassVar[tuple[str, ...]] = ()  # parts that some terms need, as in their `requires`

    backbone: BackboneSettings = ConvSettings()  # noqa: RUF009 (it is frozen)
    width: int = 256  # channels of the neck and heads; terms size their networks by it too
    published_size: int = 600  # the short side at which settings in pixels are written
    # Give a location or an anchor to every object, also where the published rule leaves it none.
    assign_all: bool = False
    min_score: float = 0.0  # a detection must score above this
    nms_iou: float = 0.3  # NMS drops a box that overlaps a better one by more; 1 is for no NMS
    max_detections: int = 100  # the most detections in one image

    def __post_init__(self) -> None:
        require_positive(self, "detector", "width", "published_size", "max_detections")
        require_fractions(self, "detector", "min_score", "nms_iou")
        require(self.width % 32 == 0, "'detector.width' must be a multiple of 32.")

    @property
    def needs_nms(self) -> bool:
        return self.nms_iou < 1

    def with_room_for(self, detections: int) -> Self:
        """The settings with every cap raised so far that an image can have this many detections."""
        return replace(self, max_detections=max(self.max_detections, detections))

    @abstractmethod
    def build(self, backbone: Backbone, classes: int, input_size: int) -> Detector:
        """The detector on `backbone`, for images whose short side is `input_size`."""


class Detector[Outputs](nn.Module, ABC):
    """`features`, then `heads`, then `losses` or `instances`; or `predict` for all of inference."""

    compiled: tuple[str, ...] = ("features",)  # the methods that `compile` compiles

    backbone: nn.Module  # a Backbone, or a term's wrapper of one
    neck: nn.Module  # from the backbone's stages to the levels that the heads read
    level_shapes: list[MapShape]
    instance_width: int  # D of `Instances.features`

    def __init__(
        self, settings: DetectorSettings, backbone: Backbone, classes: int, input_size: int
    ) -> None:
        super().__init__()
        self.settings = settings
        self.classes = classes
        self.width = settings.width
        self.pixel_scale = input_size / settings.published_size
        self.backbone, self.multiple = backbone, backbone.multiple
        self.neck = nn.Identity()
        self.stage_shapes = self.level_shapes = backbone.shapes

    def features(self, batch: Batch) -> Features:
        if self.multiple > 1:
            below, right = (-side % self.multiple for side in batch.pixels.shape[2:])
            padded = F.pad(batch.pixels, (0, right, 0, below), value=PADDING_GREY)
            batch = replace(batch, pixels=padded)
        features = self.backbone(batch)
        return replace(features, levels=self.neck(features.stages))

    @abstractmethod
    def heads(self, features: Features, targets: Targets | None) -> Outputs:
        """The heads' raw outputs and, given `targets`, what they are assigned to."""

    @abstractmethod
    def losses(self, outputs: Outputs, targets: Targets) -> dict[str, Tensor]:
        """The supervised losses of `heads(features, targets)`."""

    def distillation_losses(
        self, features: Features, teacher: Self, taught: Features, min_score: float
    ) -> dict[str, Tensor]:
        """Losses that pull this detector towards `teacher`, which saw the same boxes as `taught`.

        By default, the teacher's detections of at least `min_score` serve as labels.
        """
        found = teacher.detections(teacher.heads(taught, None), taught.sizes)
        targets = as_targets(found, min_score)
        return self.losses(self.heads(features, targets), targets)

    @abstractmethod
    def instances(self, outputs: Outputs) -> Instances:
        """The candidate objects, for terms that align or label them."""

    @abstractmethod
    def candidates(self, outputs: Outputs) -> Detections:
        """Scored boxes [B, N, ...] of `heads(features, None)`, before NMS."""

    @torch.no_grad()
    def predict(self, batch: Batch) -> list[Detections]:
        """Each image's detections, best first, in input pixels."""
        return self.detections(self.heads(self.features(batch), None), batch.sizes)

    def detections(self, outputs: Outputs, sizes: Tensor) -> list[Detections]:
        """The same, from `heads(features, None)`."""
        found = self.candidates(outputs)
        found = replace(found, boxes=boxes.clip(found.boxes, sizes))
        return [self._select(found[image]) for image in range(len(sizes))]

    def _select(self, found: Detections) -> Detections:
        has_area = (boxes.sides(found.boxes) > 0).all(dim=-1)
        found = found[(found.scores > self.settings.min_score) & has_area]
        if self.settings.needs_nms:
            kept = batched_nms(found.boxes, found.scores, found.labels, self.settings.nms_iou)
        else:
            kept = found.scores.argsort(descending=True, stable=True)
        return found[kept[: self.settings.max_detections]]


def initialise(module: nn.Module, std: float = 0.01) -> None:
    """Normal weights and zero biases, as the papers give their new layers."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.normal_(layer.weight, std=std)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def conv_tower(width: int, depth: int) -> nn.Sequential:
    """FCOS's blocks of 3x3 convolution, group norm and ReLU. A group has 8 channels."""
    tower = nn.Sequential()
    for _ in range(depth):
        conv, norm = nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(width // 8, width)
        tower.extend([conv, norm, nn.ReLU(inplace=True)])
    return tower
