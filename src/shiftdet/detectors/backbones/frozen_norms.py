"""Freezing a network's batch norms, and folding each into the convolution before it."""

from itertools import pairwise

from timm.layers import freeze_batch_norm_2d
from torch import Tensor, nn


def freeze_norms(module: nn.Module, *, keep_trained: bool = False) -> None:
    """In place. With `keep_trained`, a norm whose parameters get gradients stays as it is."""
    children = list(module.named_children())
    for (conv_name, conv), (name, child) in pairwise([("", nn.Identity()), *children]):
        if not isinstance(child, nn.BatchNorm2d | nn.SyncBatchNorm):
            freeze_norms(child, keep_trained=keep_trained)
        elif keep_trained and any(p.requires_grad for p in child.parameters()):
            continue
        elif type(conv) is nn.Conv2d and conv.bias is None and type(child) is nn.BatchNorm2d:
            setattr(module, conv_name, FoldedConv(conv, child))
            setattr(module, name, nn.Identity())
        else:
            setattr(module, name, freeze_batch_norm_2d(child))


class FoldedConv(nn.Module):
    """A convolution and the frozen batch norm after it, as one pass over the feature map."""

    scale: Tensor
    shift: Tensor

    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        assert norm.running_mean is not None and norm.running_var is not None
        scale = norm.weight.detach() * (norm.running_var + norm.eps).rsqrt()
        self.conv = conv
        self.register_buffer("scale", scale.view(-1, 1, 1, 1))
        self.register_buffer("shift", norm.bias.detach() - norm.running_mean * scale)

    def forward(self, values: Tensor) -> Tensor:
        weight = self.conv.weight * self.scale.to(self.conv.weight.dtype)
        return self.conv._conv_forward(values, weight, self.shift)
