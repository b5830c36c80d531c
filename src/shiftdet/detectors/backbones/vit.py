"""A plain vision transformer such as DINOv2, under a simple pyramid (Li et al. 2022)."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import timm
import torch
from timm.layers import LayerNorm2d
from torch import Tensor, nn
from torch.nn import functional as F

from shiftdet.detectors.backbones.backbone import Backbone, BackboneSettings
from shiftdet.detectors.backbones.networks import (
    NetworkSettings,
    create_network,
    register_pixel_statistics,
)
from shiftdet.detectors.structures import MapShape
from shiftdet.settings import require, require_fractions, require_positive

PATCH = 16  # pixels. timm resamples the kernel of a network with other patches, such as DINOv2's 14


@dataclass(frozen=True, kw_only=True)
class VitSettings(NetworkSettings, BackboneSettings):
    """One of timm's plain vision transformers, such as DINOv2, under a simple pyramid."""

    type: ClassVar[str] = "vit"

    name: str = "vit_base_patch14_dinov2.lvd142m"  # a timm model
    blocks: int = 0  # use only this many of its first blocks; 0 is for all
    joined_blocks: int = 4  # the pyramid reads this many blocks, evenly spaced up to the last
    strides: tuple[Literal[4, 8, 16, 32], ...] = (8, 16)  # of the pyramid's maps
    channels: int = 256  # of the pyramid's maps
    layer_decay: float = 0.8  # each block learns at this fraction of the rate of the one above it
    frozen: bool = False  # train the pyramid alone

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "detector.backbone", "joined_blocks", "strides", "channels")
        require_fractions(self, "detector.backbone", "layer_decay")
        rising = list(self.strides) == sorted(set(self.strides))
        require(rising, "'detector.backbone.strides' must rise.")
        require(
            timm.models.is_model_in_modules(self.name, ["vision_transformer"]),
            f"The backbone type vit takes timm's plain vision transformers, not {self.name}.",
        )

    def build(self, pretrained: bool) -> VitBackbone:
        return VitBackbone(create_network(self, pretrained=pretrained, patch_size=PATCH), self)


class VitBackbone(Backbone):
    is_per_image = True
    is_pretrained = False  # the pyramid is new, and the transformer speaks for itself
    mean: Tensor
    std: Tensor

    def __init__(self, network: Any, settings: VitSettings) -> None:
        super().__init__()
        register_pixel_statistics(self, network)
        self.transformer = Transformer(network, settings).requires_grad_(not settings.frozen)
        width = settings.channels
        self.join = nn.Conv2d(len(self.transformer.read) * network.embed_dim, width, 1)
        self.levels = nn.ModuleList(Level(width, stride) for stride in settings.strides)
        self.shapes = [MapShape(width, stride) for stride in settings.strides]
        self.multiple = max(PATCH, *settings.strides)

    def maps(self, pixels: Tensor) -> list[Tensor]:
        images = (pixels - self.mean) / self.std
        joined = self.join(self.transformer(images))
        return [level(joined, images) for level in self.levels]


class Transformer(nn.Module):
    """From images of any size to the chosen blocks' patches, side by side as one map."""

    is_pretrained = True

    def __init__(self, network: Any, settings: VitSettings) -> None:
        super().__init__()
        depth = settings.blocks or len(network.blocks)
        require(
            depth <= len(network.blocks),
            f"{settings.name} has {len(network.blocks)} blocks. Lower 'detector.backbone.blocks'.",
        )
        self.embedding, self.blocks = Embedding(network), network.blocks[:depth]
        self.norm = network.norm
        count = min(settings.joined_blocks, depth)
        self.read = [depth * number // count for number in range(1, count + 1)]
        for below, layer in enumerate(reversed([self.embedding, *self.blocks])):
            vars(layer)["lr_factor"] = settings.layer_decay**below

    def forward(self, images: Tensor) -> Tensor:
        rows, columns = (side // PATCH for side in images.shape[2:])
        tokens, found = self.embedding(images), []
        for number, block in enumerate(self.blocks, 1):
            tokens = block(tokens)
            if number in self.read:
                found.append(self.norm(tokens[:, self.embedding.prefix.shape[1] :]))
        return torch.cat(found, dim=-1).unflatten(1, (rows, columns)).permute(0, 3, 1, 2)


class Embedding(nn.Module):
    """timm's own branches on the image's size, which would fix that size in an exported graph."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.patches, self.norm = network.patch_embed.proj, network.norm_pre
        positions, grid = network.pos_embed.detach(), network.patch_embed.grid_size
        start = positions.shape[1] - grid[0] * grid[1]
        tokens = (t.detach() for t in (network.cls_token, network.reg_token) if t is not None)
        prefix = torch.cat([positions[:, :0], *tokens], dim=1)
        self.prefix = nn.Parameter(prefix + positions[:, :start] if start else prefix)
        self.positions = nn.Parameter(positions[:, start:].mT.unflatten(2, grid).contiguous())

    def forward(self, images: Tensor) -> Tensor:
        patches = self.patches(images)
        patches = patches + F.interpolate(self.positions, patches.shape[2:], mode="bicubic")
        prefix = self.prefix.expand(images.shape[0], -1, -1)
        return self.norm(torch.cat([prefix, patches.flatten(2).mT], dim=1))


class Level(nn.Module):
    """Rescales the patches' map. A finer one gets the missing detail from a small stem."""

    def __init__(self, width: int, stride: int) -> None:
        super().__init__()
        self.rescale: nn.Module = nn.Identity()
        self.stem: nn.Sequential | None = None
        if stride > PATCH:
            self.rescale = nn.MaxPool2d(stride // PATCH)
        elif stride < PATCH:
            self.rescale = nn.ConvTranspose2d(width, width, PATCH // stride, PATCH // stride)
            self.stem, inputs = nn.Sequential(), 3
            for outputs in (16, 32, 64)[: stride.bit_length() - 1]:
                conv = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1)
                self.stem.extend([conv, LayerNorm2d(outputs), nn.ReLU()])
                inputs = outputs
            self.stem.append(nn.Conv2d(inputs, width, 1))
        self.norm = LayerNorm2d(width)

    def forward(self, patches: Tensor, images: Tensor) -> Tensor:
        values = self.rescale(patches)
        return self.norm(values if self.stem is None else values + self.stem(images))
