"""Muon against torch's own, which takes matrices alone, and against the SVD."""

import pytest
import torch

from shiftdet.training.optimization import muon


@pytest.mark.parametrize("shape", [(32, 288), (96, 40)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_singular_vectors_stay_and_the_values_become_about_one(shape, dtype):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    matrix = left * torch.logspace(0, -1.5, min(shape)) @ right
    in_its_basis = left.T @ muon.orthogonalised(matrix.to(dtype)).float() @ right.T
    values = in_its_basis.diagonal()
    assert values.min() > 0.6 and values.max() < 1.3
    assert (in_its_basis - values.diag()).abs().max() < 0.15


@pytest.mark.parametrize("rank", [0, 1, 3])
def test_rounding_does_not_blow_up_a_gradient_of_low_rank(rank):
    torch.manual_seed(0)
    matrix = (torch.randn(64, rank) @ torch.randn(rank, 576)).bfloat16()
    assert torch.linalg.matrix_norm(muon.orthogonalised(matrix).float(), 2) < 1.3


def test_a_convolution_moves_as_torchs_matrix_does_and_the_rest_as_in_adamw():
    torch.manual_seed(0)
    kernel = torch.randn(32, 8, 3, 3).to(memory_format=torch.channels_last)
    starts = [kernel, torch.randn(7, 64), torch.randn(32)]
    ours = [start.clone().requires_grad_() for start in starts]
    theirs = [start.clone().requires_grad_() for start in (kernel.flatten(1), *starts[1:])]
    shared = {"lr": 0.01, "weight_decay": 0.1}
    optimizers = [
        muon.Muon([{"params": ours, "weight_decay": 0.1}], 0.01, 0.9, bf16=False),
        torch.optim.AdamW(theirs[1:], **shared),
        torch.optim.Muon(
            theirs[:1],
            momentum=0.9,
            ns_steps=muon.ITERATIONS,
            adjust_lr_fn="match_rms_adamw",
            **shared,
        ),
    ]
    for _ in range(3):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.reshape(other.shape).clone()
        for optimizer in optimizers:
            optimizer.step()
    for start, one, other in zip(starts, ours, theirs, strict=True):
        assert (one - other.view_as(one)).norm() < 0.03 * (one - start).norm()
