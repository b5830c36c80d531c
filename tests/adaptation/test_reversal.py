"""Each loss reaches the backbone, with the sign that its paper gives it."""

import pytest
import torch
from builders import EVERY_TARGET_NODE, flat_gradient, losses_of, model_of

from shiftdet.adaptation import adversarial

# model, loss, and the factor between its gradient in the backbone and the true derivative
FACTORS = [
    ("daf", "pixel", -0.1),
    ("daf", "instance", -0.1),
    ("daf", "consistency", 0.1),
    ("maf", "stage_1", -0.1),
    ("maf", "stage_2", -0.1),
    ("maf", "stage_3", -0.1),
    ("swda", "local", -1),
    ("swda", "global", -1),
    ("idf", "main_image_1", -1),
    ("idf", "main_image_3", -1),
    ("idf", "idf_instance", -1),
    ("idf", "auxiliary_image_2", 1),
    ("idf", "auxiliary_roi_class", 1),
    ("csda_fcos", "pixel", -0.02),
    ("csda_fcos", "sgff_scale", -0.02),
    ("csda_fcos", "sgff_category", 1),
    ("csda_fcos", "safe", 1),
    ("csda_rcnn", "instance", -0.1),
    ("csda_rcnn", "sgff_scale", -0.1),
    ("csda_rcnn", "sgff_category", 1),
    ("csda_rcnn", "safe", 1),
]


@pytest.mark.parametrize(("name", "loss", "factor"), FACTORS)
def test_the_backbone_gets_the_true_gradient_times_the_coefficient(name, loss, factor, monkeypatch):
    model = model_of(name, EVERY_TARGET_NODE if "csda" in name else None)
    ours = flat_gradient(losses_of(model)[loss], model.detector.backbone)
    monkeypatch.setattr(adversarial._ScaledGradient, "apply", lambda values, factor: values)
    true = flat_gradient(losses_of(model)[loss], model.detector.backbone)
    assert true.norm() > 0
    assert (ours - factor * true).norm() < 1e-3 * ours.norm()


def test_a_discriminator_learns_to_call_the_source_positive():
    logits, mask = torch.tensor([2.0, -1.0, 50.0]), torch.tensor([True, True, False])
    for is_source in (True, False):
        wanted = torch.full((2,), float(is_source))
        expected = torch.nn.functional.binary_cross_entropy_with_logits(logits[:2], wanted)
        torch.testing.assert_close(adversarial.domain_loss(logits, is_source, mask), expected)
