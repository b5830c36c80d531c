"""A linear layer so wide, like VGG's fc6, that a second copy of its weights is worth avoiding."""

from typing import Any

import torch
from torch import Tensor, nn

MIN_WEIGHTS = 2**24
BAND_WEIGHTS = 2**21  # about this many are cast at a time, and so are still in the cache


class WideLinear(nn.Linear):
    """Under a CPU's autocast, it casts its weights a band at a time, unless they need a gradient.

    The training step builds that gradient itself, so there they do not.
    """

    @property
    def is_wide(self) -> bool:
        return self.weight.numel() >= MIN_WEIGHTS

    @property
    def casts_itself(self) -> bool:
        return self.is_wide and self.weight.is_cpu

    def forward(self, input: Tensor) -> Tensor:
        learns = self.weight.requires_grad and torch.is_grad_enabled()
        if learns or not (self.casts_itself and torch.is_autocast_enabled("cpu")):
            return super().forward(input)
        dtype = torch.get_autocast_dtype("cpu")
        return _BandedProduct.apply(input.to(dtype), self.weight.T) + self.bias.to(dtype)


class _BandedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, matrix: Tensor) -> Tensor:
        ctx.save_for_backward(matrix)
        return _product(values, matrix)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _product(gradient, ctx.saved_tensors[0].T), None


def _product(values: Tensor, matrix: Tensor) -> Tensor:
    columns = 2 ** (BAND_WEIGHTS // len(matrix)).bit_length()  # a power of two multiplies fastest
    bands = matrix.split(columns, dim=1)
    # One buffer for all: glibc seldom fits an aligned block into the gap that the last one left.
    cast = torch.empty_like(bands[0], dtype=values.dtype)
    return torch.cat([values @ cast[:, : band.shape[1]].copy_(band) for band in bands], dim=-1)
