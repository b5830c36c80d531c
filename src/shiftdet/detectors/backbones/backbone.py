"""What every backbone offers to a detector."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn

from shiftdet.data.batches import Batch
from shiftdet.detectors.structures import FeatureMap, Features, MapShape


@dataclass(frozen=True, kw_only=True)
class BackboneSettings(ABC):
    type: ClassVar[str]  # its name in a recipe, as `detector.backbone.type`

    @abstractmethod
    def build(self, pretrained: bool) -> Backbone:
        """Without `pretrained`, trained weights are about to be loaded, so download nothing."""

    @property
    def initial_weights(self) -> str:
        """Where they come from, for reports."""
        return f"those of the backbone {self.type}"


class Backbone(nn.Module, ABC):
    """Turns images into feature maps."""

    shapes: list[MapShape]  # each map's channels and stride, fine to coarse
    multiple = 1  # the detector pads the images' sides to a multiple of this
    is_pretrained = True  # `optimizer.backbone_lr_factor` applies to the modules that say so
    is_per_image = False  # true if its maps depend on neither the batch's other images nor chance
    # Weights and biases of an ImageNet classifier's hidden layers, for an RoI head to start from.
    hidden_layers: Sequence[tuple[Tensor, Tensor]] = ()

    @abstractmethod
    def maps(self, pixels: Tensor) -> list[Tensor]:
        """One map [B, C, H, W] for each of `shapes`, from uint8 RGB images [B, 3, H, W]."""

    def forward(self, batch: Batch) -> Features:
        pairs = zip(self.maps(batch.pixels), self.shapes, strict=True)
        stages = [FeatureMap(values, shape.stride) for values, shape in pairs]
        return Features(stages=stages, levels=[], sizes=batch.sizes)
