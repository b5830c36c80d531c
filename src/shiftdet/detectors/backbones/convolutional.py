"""A timm network, cut into stages at named layers."""

from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor, nn

from shiftdet.detectors.backbones.backbone import Backbone, BackboneSettings
from shiftdet.detectors.backbones.frozen_norms import freeze_norms
from shiftdet.detectors.backbones.networks import (
    NetworkSettings,
    create_network,
    register_pixel_statistics,
)
from shiftdet.detectors.structures import MapShape
from shiftdet.errors import ShiftdetError
from shiftdet.settings import require

PROBE_SIZE = 64
LEAST_NORM_BATCH = 4  # images in a micro-batch, from which a batch norm's statistics are steady


@dataclass(frozen=True, kw_only=True)
class ConvSettings(NetworkSettings, BackboneSettings):
    """A convolutional timm network that applies its layers in order, such as VGG or a ResNet."""

    type: ClassVar[str] = "conv"

    # The layers at which the stages end, shallow to deep.
    taps: tuple[str, ...] = ("features.15", "features.22", "features.29")
    frozen_through: str | None = "features.9"  # the last layer that is not trained
    train_norms: bool = False  # whether the batch norms after that layer learn too

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.taps, "'detector.backbone.taps' must name at least one layer.")

    def build(self, pretrained: bool) -> ConvBackbone:
        return ConvBackbone(create_network(self, pretrained=pretrained), self)


RESNET_50 = ConvSettings(
    name="resnet50.tv_in1k", taps=("layer2", "layer3", "layer4"), frozen_through="layer1"
)


class ConvBackbone(Backbone):
    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, settings: ConvSettings) -> None:
        super().__init__()
        register_pixel_statistics(self, network)
        self.hidden_layers = _hidden_layers(network)
        layers = _layers_in_order(network)
        names = list(layers)
        ends = [_position(names, tap, settings.name) for tap in settings.taps]
        require(ends == sorted(set(ends)), "List 'detector.backbone.taps' from shallow to deep.")
        modules = list(layers.values())
        if settings.frozen_through:
            last = _position(names, settings.frozen_through, settings.name)
            nn.ModuleList(modules[:last]).requires_grad_(False)
        stages = [nn.Sequential(*modules[a:b]) for a, b in pairwise([0, *ends])]
        self.shapes = _freeze_and_measure(stages, settings)
        self.is_per_image = not settings.train_norms
        self.stages = nn.ModuleList(stages).train()

    def normalise(self, pixels: Tensor) -> Tensor:
        return (pixels - self.mean).div_(self.std)

    def maps(self, pixels: Tensor) -> list[Tensor]:
        maps = [self.normalise(pixels)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]


def _hidden_layers(network: nn.Module) -> list[tuple[Tensor, Tensor]]:
    """VGG's fc6 and fc7. They are zero if its weights file lacked them."""
    given = network.state_dict()
    return [
        (given[f"{name}.weight"], given[f"{name}.bias"])
        for name in ("pre_logits.fc1", "pre_logits.fc2")
        if f"{name}.weight" in given and given[f"{name}.weight"][0].any()
    ]


@torch.no_grad()
def _freeze_and_measure(stages: list[nn.Sequential], settings: ConvSettings) -> list[MapShape]:
    probe = torch.linspace(-2, 2, 3 * PROBE_SIZE**2).view(1, 3, PROBE_SIZE, PROBE_SIZE)
    unsupported = (
        f"The backbone {settings.name} is not a plain series of convolutional stages. "
        "For a vision transformer, set 'detector.backbone.type' to vit."
    )
    shapes = []
    for stage in stages:
        try:
            expected = stage.eval()(probe)
            freeze_norms(stage, keep_trained=settings.train_norms)
            probe = stage(probe)
        except (RuntimeError, AssertionError, TypeError) as error:
            raise ShiftdetError(f"{unsupported} {error}") from error
        unchanged = (probe - expected).norm() <= 1e-3 * expected.norm()
        require(probe.ndim == 4 and unchanged, unsupported)
        shapes.append(MapShape(probe.shape[1], PROBE_SIZE // probe.shape[2]))
    return shapes


def _layers_in_order(network: nn.Module) -> dict[str, nn.Module]:
    layers: dict[str, nn.Module] = {}
    for name, child in network.named_children():
        if isinstance(child, nn.Sequential):
            layers |= {f"{name}.{inner}": layer for inner, layer in child.named_children()}
        else:
            layers[name] = child
    return layers


def _position(names: list[str], layer: str, backbone: str) -> int:
    """How many layers there are up to and including `layer`, which may name a group of them."""
    found = [place for place, name in enumerate(names, 1) if f"{name}.".startswith(f"{layer}.")]
    if not found:
        raise ShiftdetError(
            f"{backbone} has no layer {layer!r}. Set 'detector.backbone.taps' and "
            f"'detector.backbone.frozen_through' to some of: {', '.join(names)}."
        )
    return found[-1]
