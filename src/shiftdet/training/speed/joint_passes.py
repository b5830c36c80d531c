"""Several small micro-batches through the backbone and neck as one batch.

The heads and losses still see one at a time, so the result is that of separate passes.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache, partial

import torch
from torch import nn

from shiftdet.adaptation.term import View
from shiftdet.data.batches import Batch
from shiftdet.detectors.backbones.backbone import Backbone
from shiftdet.detectors.detector import Detector
from shiftdet.detectors.structures import FeatureMap, Features

# Of one stream, by kind of device. Larger micro-batches fill a GPU, and are split to save memory.
MAX_PIXELS = {"cuda": 2**20}
COUPLING = (nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd)


def can_join(detector: Detector, batches: Sequence[Batch], device: torch.device) -> bool:
    """Whether each image's features would be the same, and the pass small."""
    return (
        len(batches) > 1
        and sum(batch.pixels[:, 0].numel() for batch in batches) <= MAX_PIXELS.get(device.type, 0)
        and isinstance(detector.backbone, Backbone)
        and detector.backbone.is_per_image
        and not any(isinstance(module, COUPLING) for module in detector.neck.modules())
    )


def join(micro_batches: Sequence[Mapping[str, View]]) -> None:
    """A stream's views of one shape share a pass, which runs when the first of them is read."""
    alike = defaultdict(list)
    for views in micro_batches:
        for stream, view in views.items():
            alike[stream, view.batch.pixels.shape].append(view)
    for group in alike.values():
        if len(group) > 1:
            _join_alike(group)


def _join_alike(views: Sequence[View]) -> None:
    detector, batches = views[0].detector, [view.batch for view in views]

    @cache
    def parts() -> list[Features]:
        pixels, sizes = (
            torch.cat([b.pixels for b in batches]),
            torch.cat([b.sizes for b in batches]),
        )
        whole = detector.features(Batch(pixels, sizes))
        stages, levels = (_split(maps, len(batches)) for maps in (whole.stages, whole.levels))
        return list(map(Features, stages, levels, (batch.sizes for batch in batches), strict=True))

    for place, view in enumerate(views):
        view.extract = partial(lambda place: parts()[place], place)


def _split(maps: list[FeatureMap], count: int) -> list[list[FeatureMap]]:
    chunks = [[FeatureMap(values, m.stride) for values in m.values.chunk(count)] for m in maps]
    return [list(part) for part in zip(*chunks, strict=True)]
