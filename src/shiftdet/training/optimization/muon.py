"""Muon (Jordan et al. 2024): momentum whose singular values are all made about one.

torch's own takes matrices alone, and no convolution. Steps have AdamW's size (Liu et al. 2025,
Eq. 4), so the two share one learning rate.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

NEWTON_SCHULZ, ITERATIONS = (3.4445, -4.7750, 2.0315), 4
ADAM_RMS = 0.2
LEAST_SIDE = 32  # a thinner matrix, such as a head's last layer, is AdamW's


class Muon(torch.optim.AdamW):
    """Muon for the hidden layers' weights, and AdamW for all other parameters."""

    def __init__(self, groups: Sequence[dict[str, Any]], lr: float, momentum: float, bf16: bool):
        parts = [
            group | {"params": chosen, "is_hidden": kind}
            for group in groups
            for kind in (False, True)
            if (chosen := [p for p in group["params"] if _is_hidden(p) == kind])
        ]
        super().__init__(parts, lr, betas=(momentum, 0.999), fused=True)
        self.dtype = torch.bfloat16 if bf16 else torch.float32

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"] if group["is_hidden"] else ():
                if weight.grad is not None:
                    self._update(weight, weight.grad, group)
                    weight.grad = None  # so that AdamW passes over it
        super().step()

    def _update(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        momentum, state = group["betas"][0], self.state[weight]
        if not state:
            state["exp_avg"] = torch.zeros_like(weight)
        ahead = gradient.lerp(state["exp_avg"].lerp_(gradient, 1 - momentum), momentum)  # Nesterov
        # Any order of a row's entries gives the same result, and channels-last needs no copy.
        rows = ahead.movedim(1, -1)
        change = orthogonalised(rows.flatten(1).to(self.dtype))
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        size = group["lr"] * ADAM_RMS * max(change.shape) ** 0.5
        weight.movedim(1, -1).add_(change.reshape(rows.shape), alpha=-size)


def orthogonalised(matrix: Tensor) -> Tensor:
    """Newton-Schulz iterations, two at a time on the small Gram matrix. More would blow up."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    matrix = matrix / matrix.norm().clamp(min=1e-12)
    for _ in range(ITERATIONS // 2):
        first = _factor(gram := matrix @ matrix.T)
        matrix = (_factor(first @ gram @ first) @ first) @ matrix
    return matrix


def _factor(gram: Tensor) -> Tensor:
    a, b, c = NEWTON_SCHULZ
    factor = torch.addmm(gram, gram, gram, beta=b, alpha=c)
    factor.diagonal().add_(a)
    return factor


def _is_hidden(parameter: Tensor) -> bool:
    return parameter.ndim > 1 and min(len(parameter), parameter[0].numel()) >= LEAST_SIDE
