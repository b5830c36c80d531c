"""What adversarial terms share: gradient reversal, discriminators and their losses."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shiftdet.detectors.structures import masked_mean

IS_SOURCE = (True, False)  # of `Seen.views`. A discriminator's logit is positive for the source.


class _ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, factor: float | Tensor) -> Tensor:
        ctx.factor = factor
        return values.view_as(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return (gradient * ctx.factor).to(gradient.dtype), None


def reverse_gradient(values: Tensor, coefficient: float | Tensor) -> Tensor:
    """The identity, whose gradient is multiplied by `-coefficient` (Ganin and Lempitsky 2015)."""
    return _ScaledGradient.apply(values, -coefficient)


def domain_loss(logits: Tensor, is_source: bool, mask: Tensor, gamma: float = 0.0) -> Tensor:
    """Mean binary cross-entropy where `mask` holds; a focal loss if `gamma` is above 0."""
    logits = logits.float().reshape(mask.shape)
    towards_wrong = -logits if is_source else logits
    loss = F.softplus(towards_wrong)
    if gamma:
        loss = loss * (gamma * F.logsigmoid(towards_wrong)).exp()  # (1 - p) ** gamma
    return masked_mean(loss, mask)


def mlp(widths: Sequence[int], *, dropout: float = 0.0, norm: bool = False) -> nn.Sequential:
    """Linear layers. Each hidden one is followed by optional layer norm, ReLU, optional dropout."""
    layers = nn.Sequential()
    for inputs, outputs in pairwise(widths[:-1]):
        layers.append(nn.Linear(inputs, outputs))
        if norm:
            layers.append(nn.LayerNorm(outputs, elementwise_affine=False))
        layers.append(nn.ReLU())
        if dropout:
            layers.append(nn.Dropout(dropout))
    return layers.append(nn.Linear(*widths[-2:]))
