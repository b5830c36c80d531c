"""Deformable DETR (Zhu et al. 2021), without box refinement or a first stage, as SFA uses it."""

from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import nn
from torch.nn import functional as F
from torchvision.ops import MLP

from shiftdet.detectors.backbones.backbone import Backbone, BackboneSettings
from shiftdet.detectors.backbones.convolutional import RESNET_50
from shiftdet.detectors.detector import CLASS_PRIOR, DetectorSettings, initialise
from shiftdet.detectors.detr.set_prediction import DetrOutputs, SetPredictor
from shiftdet.detectors.detr.transformer import Decoder, Encoder, TransformerSettings
from shiftdet.detectors.structures import (
    FeatureMap,
    Features,
    MapShape,
)
from shiftdet.settings import require, require_positive

SIZE_PRIOR = -2.0  # the logit of a box's fraction of the image's side


@dataclass(frozen=True, kw_only=True)
class DetrSettings(DetectorSettings):
    """Deformable DETR."""

    type: ClassVar[str] = "detr"
    offers: ClassVar[tuple[str, ...]] = ("transformer",)

    backbone: BackboneSettings = RESNET_50
    published_size: int = 800
    nms_iou: float = 1.0  # one-to-one matching leaves no duplicates, so it needs no NMS
    merged_stages: int = 3  # the transformer reads this many of the backbone's last stages
    extra_levels: int = 1  # beyond them, each at twice the stride
    transformer: TransformerSettings = field(default_factory=TransformerSettings)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "detector", "merged_stages")
        require(
            self.width % self.transformer.heads == 0,
            "'detector.width' must be a multiple of 'detector.transformer.heads'.",
        )

    def build(self, backbone: Backbone, classes: int, input_size: int) -> Detr:
        return Detr(self, backbone, classes, input_size)


class Projections(nn.Module):
    """Brings each stage to the transformer's width. Extra levels derive from the last stage."""

    def __init__(self, stages: list[MapShape], width: int, extra_levels: int) -> None:
        super().__init__()
        self.stages = len(stages)
        self.shapes = [MapShape(width, stage.stride) for stage in stages]
        convs = [nn.Conv2d(stage.channels, width, 1) for stage in stages]
        for extra in range(extra_levels):
            convs.append(nn.Conv2d(width if extra else stages[-1].channels, width, 3, 2, 1))
            self.shapes.append(MapShape(width, 2 * self.shapes[-1].stride))
        for conv in convs:
            nn.init.xavier_uniform_(conv.weight)
            nn.init.zeros_(conv.get_parameter("bias"))
        self.layers = nn.ModuleList(
            nn.Sequential(conv, nn.GroupNorm(width // 8, width)) for conv in convs
        )

    def forward(self, stages: list[FeatureMap]) -> list[FeatureMap]:
        read = zip(self.layers, stages[-self.stages :], strict=False)
        maps = [layer(stage.values) for layer, stage in read]
        for extra, layer in enumerate(self.layers[self.stages :]):
            maps.append(layer(maps[-1] if extra else stages[-1].values))
        return [FeatureMap(m, shape.stride) for m, shape in zip(maps, self.shapes, strict=True)]


class Detr(SetPredictor):
    compiled = ("features", "dense")
    settings: DetrSettings

    def __init__(
        self, settings: DetrSettings, backbone: Backbone, classes: int, input_size: int
    ) -> None:
        super().__init__(settings, backbone, classes, input_size)
        width, stages = settings.width, self.stage_shapes[-settings.merged_stages :]
        self.neck = projections = Projections(stages, width, settings.extra_levels)
        self.level_shapes, self.instance_width = projections.shapes, width
        self.encoder = Encoder(settings.transformer, width, len(self.level_shapes))
        self.decoder = Decoder(settings.transformer, width, len(self.level_shapes))
        self.classifier = nn.Linear(width, classes)
        self.regressor = MLP(width, [width, width, 4])
        nn.init.constant_(self.classifier.bias, CLASS_PRIOR)
        initialise(self.regressor[-2], std=0)  # the last linear layer: boxes start at their priors

    def dense(self, features: Features) -> DetrOutputs:
        encoded, layout = self.encoder(features)
        decoded, references = self.decoder(encoded.tokens(-1), layout)
        queries = torch.stack([decoded.tokens(i) for i in range(len(decoded.layers))], dim=1)
        logits = self.classifier(queries).float()
        # Added in float32, the priors leave the layer's output near zero, where bfloat16 is finest.
        priors = F.pad(references, (0, 2), value=SIZE_PRIOR)
        found = (self.regressor(queries).float() + priors).sigmoid()
        valid = decoded.valid[:, None].expand(logits.shape[:3])
        return DetrOutputs(encoded, decoded, features.sizes, logits, found, valid)
