"""A detector of the `transformers` library: DETR, RT-DETR or D-FINE. `init` names one."""

import inspect
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from timm.layers import freeze_batch_norm_2d
from torch import Tensor, nn

from shiftdet.detectors.backbones.backbone import Backbone, BackboneSettings
from shiftdet.detectors.detector import DetectorSettings
from shiftdet.detectors.detr import hub
from shiftdet.detectors.detr.set_prediction import DetrOutputs, SetPredictor
from shiftdet.detectors.detr.transformer import States
from shiftdet.detectors.necks import LastStages
from shiftdet.detectors.structures import Features, MapShape
from shiftdet.settings import require

PROBE_SIZE = 64
NEVER = -50.0  # the logit of a class that a query does not name


@dataclass(frozen=True, kw_only=True)
class TransformersBackboneSettings(BackboneSettings):
    """The backbone of a `transformers` detector. `init` fills these in."""

    type: ClassVar[str] = "transformers"

    config: str = ""  # the whole detector's configuration, as JSON
    mean: tuple[float, float, float] = (0, 0, 0)  # of the pixels, which go from 0 to 1
    std: tuple[float, float, float] = (1, 1, 1)  # their standard deviation

    def build(self, pretrained: bool) -> TransformersBackbone:
        return TransformersBackbone(self)


class TransformersBackbone(Backbone):
    is_per_image = True
    mean: Tensor
    std: Tensor

    def __init__(self, settings: TransformersBackboneSettings) -> None:
        super().__init__()
        self.config, whole = settings.config, hub.create(settings.config, classes=1)
        self.network = freeze_batch_norm_2d(whole.model.backbone.model)
        self.multiple = 1 if whole.config.model_type == "detr" else 32
        for name in ("mean", "std"):
            values = 255 * torch.tensor(getattr(settings, name)).float().view(3, 1, 1)
            self.register_buffer(name, values, persistent=False)
        with torch.no_grad():
            maps = self.maps(torch.zeros(1, 3, PROBE_SIZE, PROBE_SIZE))
        self.shapes = [MapShape(m.shape[1], PROBE_SIZE // m.shape[2]) for m in maps]

    def maps(self, pixels: Tensor) -> list[Tensor]:
        found = self.network((pixels - self.mean) / self.std)
        return list(getattr(found, "feature_maps", found))  # timm's is a plain list


@dataclass(frozen=True, kw_only=True)
class TransformersSettings(DetectorSettings):
    """DETR, RT-DETR or D-FINE from the `transformers` library. `init` chooses it."""

    type: ClassVar[str] = "transformers"

    backbone: BackboneSettings = TransformersBackboneSettings()
    nms_iou: float = 1.0  # one-to-one matching leaves no duplicates, so it needs no NMS

    def build(self, backbone: Backbone, classes: int, input_size: int) -> TransformersDetector:
        return TransformersDetector(self, backbone, classes, input_size)


class GivenMaps(nn.Module):
    """Stands in for the network's backbone, which has run already. The maps come as its mask."""

    def forward(self, pixels: Tensor, maps: Any) -> Any:
        return maps


class SinePositions(nn.Module):
    """RT-DETR's own, without the `int` that would fix the size of an exported graph's images."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.build = inspect.getmodule(original).build_2d_sinusoidal_position_embedding  # type: ignore[union-attr]
        self.options = {"embed_dim": original.embed_dim, "temperature": original.temperature}

    def forward(self, **shape_and_type: Any) -> Tensor:
        return self.build(**shape_and_type, **self.options)[None]


class TransformersDetector(SetPredictor):
    """It learns by Deformable DETR's losses, which unlike the library's respect ignore regions."""

    def __init__(
        self, settings: DetectorSettings, backbone: Backbone, classes: int, input_size: int
    ) -> None:
        super().__init__(settings, backbone, classes, input_size)
        require(isinstance(backbone, TransformersBackbone), "This detector keeps its own backbone.")
        network = hub.create(str(backbone.config), classes)
        network.model.backbone = GivenMaps()
        for layer in getattr(network.model.encoder, "aifi", ()):
            layer.position_embedding = SinePositions(layer.position_embedding)
        # Running statistics would differ from worker to worker.
        self.network: Any = freeze_batch_norm_2d(network).train()
        self.is_detr = network.config.model_type == "detr"
        self.level_shapes = self.stage_shapes[-1:] if self.is_detr else self.stage_shapes
        self.neck, self.instance_width = LastStages(len(self.level_shapes)), network.config.d_model

    def dense(self, features: Features) -> DetrOutputs:
        sizes, last = features.sizes, features.levels[-1]
        maps = [
            (level.values, level.on_image(sizes).unflatten(1, level.values.shape[2:]))
            for level in features.levels
        ]
        if not self.is_detr:  # these take padding for a part of the image
            self._require_enough_locations(features)
            sizes = (last.centres()[-1] + last.stride / 2).expand_as(sizes)
        found = self.network(pixel_values=sizes[..., None, None], pixel_mask=maps)
        if self.is_detr:
            logits, boxes = self._one_against_all(found.logits.float()), found.pred_boxes[:, None]
        else:  # the encoder's choice of queries learns as one more layer
            logits = torch.cat([found.enc_topk_logits[:, None], found.intermediate_logits], dim=1)
            boxes = torch.cat(
                [found.enc_topk_bboxes[:, None], found.intermediate_reference_points], dim=1
            )
        valid = torch.ones_like(logits[..., 0], dtype=torch.bool)
        queries = States([found.last_hidden_state], valid[:, -1])
        return DetrOutputs(None, queries, sizes, logits.float(), boxes.float(), valid)

    def _one_against_all(self, logits: Tensor) -> Tensor:
        """[B, 1, Q, K] logits whose sigmoid is the softmax of DETR's K + 1."""
        chances = logits.log_softmax(dim=-1)[:, None, :, :-1].clamp(max=-1e-6)
        logits = chances - (1 - chances.exp()).log()
        if self.training:
            return logits
        return logits.masked_fill(logits < logits.amax(dim=-1, keepdim=True), NEVER)

    def _require_enough_locations(self, features: Features) -> None:
        locations = sum(level.values[0, 0].numel() for level in features.levels)
        require(
            torch.compiler.is_exporting() or locations >= self.network.config.num_queries,
            "The images are too small for this detector's queries. Raise 'input.size'.",
        )
