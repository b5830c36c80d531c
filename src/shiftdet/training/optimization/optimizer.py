"""The optimiser and its learning-rate schedule."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from shiftdet.settings import require_fractions, require_positive
from shiftdet.training.optimization.muon import Muon


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    name: Literal["sgd", "adamw", "muon"] = "sgd"  # the optimiser
    lr: float = 1e-3  # the highest learning rate
    momentum: float = 0.9  # SGD's and Muon's momentum, or AdamW's first beta
    weight_decay: float = 5e-4  # on all parameters but the biases
    backbone_lr_factor: float = 1.0  # multiplies the learning rate of the pretrained backbone
    bias_lr_factor: float = 2.0  # multiplies the learning rate of the biases
    clip: float = 10.0  # the largest norm of the whole gradient; 0 for no limit
    warmup_steps: int = 500  # in which the rate rises; never more than a tenth of the run
    schedule: Literal["drop", "cosine"] = "drop"  # how the learning rate falls
    drop_at: float = 5 / 7  # the fraction of the run after which "drop" divides the rate by ten

    def __post_init__(self) -> None:
        require_positive(self, "optimizer", "lr")
        require_fractions(self, "optimizer", "momentum", "drop_at")

    def lr_factor(self, step: int, total: int) -> float:
        """The fraction of `lr` to use in step `step` of `total`, counted from 0."""
        warmup = min(self.warmup_steps, total // 10)
        factor = min((step + 1) / (warmup + 1), 1)
        if self.schedule == "cosine":
            return factor * (1 + math.cos(math.pi * step / total)) / 2
        return factor * (0.1 if step >= round(self.drop_at * total) else 1)


def create_optimizer(
    model: nn.Module, settings: OptimizerSettings, bf16: bool = False
) -> torch.optim.Optimizer:
    """Each group has an `lr_factor`, the product of those of the modules around its parameters."""
    factors: dict[nn.Parameter, float] = defaultdict(lambda: 1.0)
    for module in model.modules():
        default = settings.backbone_lr_factor if getattr(module, "is_pretrained", False) else 1
        if (factor := default * getattr(module, "lr_factor", 1)) != 1:
            for parameter in module.parameters():
                factors[parameter] *= factor
    members = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and name.endswith("bias"):
            members[factors[parameter] * settings.bias_lr_factor, 0.0].append(parameter)
        elif parameter.requires_grad:
            members[factors[parameter], settings.weight_decay].append(parameter)
    groups = [
        {"params": parameters, "lr_factor": factor, "weight_decay": decay}
        for (factor, decay), parameters in members.items()
    ]
    if settings.name == "muon":
        return Muon(groups, settings.lr, settings.momentum, bf16)
    if settings.name == "adamw":
        return torch.optim.AdamW(groups, settings.lr, betas=(settings.momentum, 0.999), fused=True)
    sgd = torch.optim.SGD(groups, settings.lr, momentum=settings.momentum, fused=True)
    # Fused SGD creates its buffers in its first step only, and a term may start later.
    for parameters in members.values():
        sgd.state.update({p: {"momentum_buffer": torch.zeros_like(p)} for p in parameters})
    return sgd
