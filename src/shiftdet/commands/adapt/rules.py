"""From measurements of the data to settings: the resolution, the crops, the network, the batch."""

import math
from dataclasses import dataclass, field
from typing import Any

from shiftdet.commands.adapt.measuring import Measurements
from shiftdet.data.dataset import Domains
from shiftdet.data.transforms import InputSettings
from shiftdet.detectors.backbones.convolutional import LEAST_NORM_BATCH, ConvSettings
from shiftdet.settings import merge
from shiftdet.training.recipe import Recipe

# Lengths are pixels after resizing, unless they say otherwise.
LEAST_SMALL_SIDE, MOST_ENLARGEMENT = 8, 2.0  # smaller objects are enlarged, but no further
MANY_CLASSES, DETAIL_FOR_MANY = 10, 1.5  # telling many classes apart takes more pixels
CROP_BELOW = 0.1  # the typical object's side over the image's, under which crops learn faster
STRIDE_4_BELOW = 18  # small objects under this need the finest level
STRIDE_32_ABOVE = 200  # large objects over this outgrow what the third stage sees
VIT_ABOVE = 32  # DINOv2 did poorly on objects under this
USUAL_LARGEST_CROP, TILE = 384, 1536
CACHE_MEGABYTES = 1024
CPU_PIXELS, MOST_CPU_PIXELS, GPU_PIXELS = 150_000, 800_000, 2_000_000  # in a step: a core, a card
LEAST_BATCH, MOST_BATCH = 4, 64
INVERTED = 0.3
ADAMW = {"lr": 0.002, "backbone_lr_factor": 0.12, "weight_decay": 0.05}
MUON = {"name": "muon", "lr": 0.007, "backbone_lr_factor": 0.25, "weight_decay": 0.05}


@dataclass(frozen=True)
class Decision:
    topic: str
    choice: str
    reason: str
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Tier:
    """How much detail, and how large a network, a budget pays for."""

    # The pixels that the first tier could train on in the budget, from which this one is tried.
    pixels: float
    small: int  # the side that small objects get
    typical: int  # the side that the typical object gets
    short_side: int  # no image shrinks under this
    crop: int = 96  # nor is a crop smaller
    resnet: int = 18
    width: int = 64
    depth: int = 1
    takes_vit: bool = False


TIERS = (
    Tier(0, small=6, typical=16, short_side=192),
    Tier(1.2e9, small=8, typical=24, short_side=256),
    Tier(15e9, small=16, typical=48, short_side=384, crop=192, resnet=50, width=128, depth=2),
    Tier(45e9, 32, 96, 512, crop=256, resnet=50, width=128, depth=3, takes_vit=True),
)


def settings_of(decisions: list[Decision]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for decision in decisions:
        settings = merge(settings, decision.settings)
    return settings


def plan_network(data: Measurements, tier: Tier, scale: float) -> list[Decision]:
    """For the dense detector, at this multiple of the source's resolution."""
    # An object that never fits in a crop would never be learnt, so each class's usual one must.
    needed = max(min(data.large * scale, USUAL_LARGEST_CROP), data.longest * scale, tier.crop)
    crop = math.ceil(needed / 16) * 16
    is_cropped = data.typical < CROP_BELOW * data.short_side and crop < data.short_side * scale
    view = _crops(data, scale, crop) if is_cropped else _whole_images(data)
    return [view, _network(data, scale, tier, is_cropped)]


def plan_resolution(
    data: Measurements, tier: Tier, given: InputSettings | None = None
) -> tuple[float, Decision]:
    """The multiple of the source's resolution. `given` is the user's own choice of it."""
    typical = tier.typical * (DETAIL_FOR_MANY if data.classes >= MANY_CLASSES else 1)
    needs = {
        f"Small objects are {data.small:.0f} pixels across": tier.small / data.small,
        f"The typical object is {data.typical:.0f} pixels across": typical / data.typical,
        "The objects are large, so the smallest useful image decides": (
            tier.short_side / data.short_side
        ),
    }
    reason = max(needs, key=lambda need: needs[need])
    most = min(max(LEAST_SMALL_SIDE / data.small, 1), MOST_ENLARGEMENT)
    size = min(max(8 * round(min(needs[reason], most) * data.short_side / 8), 32), 8192)
    if given:
        size = min(max(round(given.scale * data.short_side) or given.size, 32), 8192)
        reason = "Your settings give it"
    scale = size / data.short_side
    settings = {
        "input.size": size,
        "input.max_aspect": max(InputSettings.max_aspect, math.ceil(1.3 * data.aspect)),
        "input.pad_to": 16,
        "input.cache": CACHE_MEGABYTES,
    }
    choice = f"{scale:.2f} times the source's, a short side of {size} pixels"
    reason += f". At this size, small ones are {scale * data.small:.0f}."
    return scale, Decision("Resolution", choice, reason, settings)


def _crops(data: Measurements, scale: float, crop: int) -> Decision:
    settings: dict[str, Any] = {
        "input.crop": crop,
        "input.paste": 2,
        "input.balance": 0.5,
        "input.jitter": [0.75, 1.35],
        "input.tile": TILE,
        "input.scale": 0 if data.grow_with_image else round(scale, 4),
    }
    reason = (
        f"The typical object spans {data.typical / data.short_side:.0%} of its image, so crops "
        "around objects teach more for each pixel. A crop must still hold a large object."
    )
    return Decision("Training view", f"crops of {crop} pixels", reason, settings)


def _whole_images(data: Measurements) -> Decision:
    reason = (
        f"The typical object spans {data.typical / data.short_side:.0%} of its image, and a large "
        f"one {max(data.large, data.longest) / data.short_side:.0%}, so crops would cut them."
    )
    return Decision("Training view", "whole images", reason, {"input.jitter": [0.7, 1.3]})


def _network(data: Measurements, scale: float, tier: Tier, is_cropped: bool) -> Decision:
    small, large = data.small * scale, max(data.large, data.longest) * scale
    is_vit = tier.takes_vit and small >= VIT_ABOVE and not is_cropped
    finest = 4 if small < STRIDE_4_BELOW else 8
    coarsest = 32 if large > STRIDE_32_ABOVE or tier.resnet > 18 else 16
    stages = {f"layer{n}": 2 ** (n + 1) for n in range(1, 5) if finest <= 2 ** (n + 1) <= coarsest}
    backbone: dict[str, Any] = {"name": f"resnet{tier.resnet}.tv_in1k", "taps": [*stages]}
    if is_vit:
        name = "vit_small_patch14_dinov2.lvd142m"
        backbone = {"type": "vit", "name": name, "strides": [*stages.values()]}
    settings = {
        "detector.backbone": backbone,
        "detector.published_size": max(round(scale * data.short_side), 600),
        "detector.width": tier.width,
        "detector.depth": tier.depth,
        "detector.merged_stages": len(stages),
        "detector.levels": len(stages),
    }
    choice = f"{backbone['name']}, with levels at strides {', '.join(map(str, stages.values()))}"
    reason = (
        "It is the largest network that has time to learn. The levels cover objects of "
        f"{small:.0f} to {large:.0f} pixels."
    )
    return Decision("Network", choice, reason, settings)


def plan_training(recipe: Recipe, backbone: ConvSettings, *, has_further: bool) -> Decision:
    """A further candidate may have to freeze the norms, and all must be trained alike."""
    can_learn = backbone.train_norms or not recipe.init
    if can_learn and recipe.batch.images >= LEAST_NORM_BATCH and not has_further:
        settings = {"optimizer": MUON, "detector.backbone.train_norms": True}
        reason = "That learns the most in a minute."
        return Decision("Optimiser", "Muon, and the batch norms learn too", reason, settings)
    reason = (
        "Muon gains only if the batch norms learn too. "
        "A small batch, --init or --candidate can freeze them."
    )
    return Decision("Optimiser", "AdamW", reason, {"optimizer": ADAMW})


def plan_augmentation(data: Measurements) -> Decision:
    if not data.target_is_grey:
        return Decision("Augmentation", "mild changes of colour", "The target is in colour.")
    reason = (
        "The target has no colour. In such images, what is bright in one can be dark in another."
    )
    choice = f"mild changes of tone, and {INVERTED:.0%} negatives"
    return Decision("Augmentation", choice, reason, {"strong.invert": INVERTED})


def plan_batch(
    settings: InputSettings, domains: Domains, resources: dict[str, float], workers: int
) -> Decision:
    """`resources` are those of one of the `workers`."""
    on_gpu = "GPU" in resources
    pixels = GPU_PIXELS if on_gpu else min(CPU_PIXELS * resources["CPU"], MOST_CPU_PIXELS)
    size = domains.source.median_size
    least = math.ceil(LEAST_BATCH / workers)
    images = min(max(round(pixels / settings.training_pixels(*size)), least), MOST_BATCH)
    chosen: dict[str, Any] = {
        "batch": {"images": images, "micro_batches": workers, "target_ratio": 0.5}
    }
    reason = f"That is enough pixels to keep {'a card' if on_gpu else 'the cores'} busy."
    whole = math.prod(settings.resized_shape(*size))
    if settings.crop and 3 * whole * len(domains.source) > settings.cache * 2**20:
        each = min(max(whole // (8 * settings.crop**2), 1), max(images // 2, 1))
        chosen["input.crops_per_image"] = each
        reason += f" The images do not fit in memory, so each gives {each} crops at a time."
    choice = f"{images * workers} {'crops' if settings.crop else 'images'} a step"
    return Decision("Batch", choice, reason, chosen)
