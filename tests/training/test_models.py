"""Every recipe in `models/`. A new one is covered without an edit here."""

import copy
from dataclasses import replace
from unittest.mock import patch

import pytest
import timm
import torch
from builders import CLASSES, EVERY_TARGET_NODE, micro_batch, model_of, random_batch, smoke
from safetensors.torch import load_file

from shiftdet.adaptation.term import View
from shiftdet.training.model import Model
from shiftdet.training.predictor import Predictor
from shiftdet.training.recipe_files import load_recipe, model_names
from shiftdet.training.step import Step
from shiftdet.training.weights import load_predictor, save_weights
from shiftdet.training.workers import Workers

CPU = Workers.current("cpu")
RULES = [
    pytest.param(name, cagrad, id=f"{name}-{'cagrad' if cagrad else 'sum'}")
    for name in model_names()
    for cagrad in ([False, True] if smoke(name).aligns else [False])
]
PAPERS = ["daf", "maf", "swda", "idf", "sfa", "csda_rcnn", "csda_fcos"]


def all_finite(tensors):
    return all(tensor.isfinite().all() for tensor in tensors)


def saved(model, path):
    predictor = Predictor(model.detector, model.recipe, ("a", "b", "c"), CPU.device)
    save_weights(predictor, path / "model.safetensors")
    return predictor


@pytest.mark.parametrize(("name", "cagrad"), RULES)
def test_a_recipe_trains_and_its_saved_model_predicts_the_same(name, cagrad, tmp_path):
    nodes = EVERY_TARGET_NODE if "nodes" in smoke(name).terms else {}
    model = model_of(name, {"cagrad.enabled": cagrad, "optimizer.lr": 1e-4, **nodes})
    step = Step(model, CPU)
    for number, objects in ((6, (0, 0)), (7, (3, 0)), (8, (4, 3))):
        metrics = step(number, [micro_batch(number, objects, model_labels=objects)])
        assert all_finite(metrics.values()) and all_finite(model.parameters())
    assert ("cagrad/tau1" in metrics) == cagrad
    assert [name for name, p in step.parameters.items() if p.grad is None] == []

    for layer_name, bias in model.detector.named_parameters():
        if "class" in layer_name and layer_name.endswith("bias"):
            bias.data.zero_()  # so that a model of three steps detects something
    image = random_batch(9, sizes=[(96, 120)]).pixels[0]
    trained = saved(model, tmp_path).predict_image(image)
    loaded = load_predictor(tmp_path, "cpu").predict_image(image)
    assert len(trained.scores) > 0
    torch.testing.assert_close(vars(loaded), vars(trained), atol=0, rtol=0)


@pytest.mark.parametrize("detector", ["rcnn", "fcos"])
def test_csda_saves_exactly_the_plain_detector(detector, tmp_path):
    saved(model_of(f"csda_{detector}"), tmp_path)
    plain = model_of(f"source_only_{detector}").detector.state_dict()
    stored = load_file(tmp_path / "model.safetensors")
    assert {k: v.shape for k, v in stored.items()} == {k: v.shape for k, v in plain.items()}


def published_schedule(name):
    """The optimiser, its learning rate, the steps, and the step of the tenfold drop."""
    if smoke(name).detector.type == "detr":
        return torch.optim.AdamW, 2e-4, 37_200, 0.8
    if smoke(name).detector.type == "fcos" or name == "csda_rcnn":
        return torch.optim.SGD, 0.0025, 100_000, 0.9
    return torch.optim.SGD, 1e-3, 70_000, 5 / 7


@pytest.fixture(scope="module")
def networks_drawn_once():
    """Drawing VGG's random weights takes longer than its step."""
    draw, drawn = timm.create_model, {}

    def create(name, **options):
        if name not in drawn:
            drawn[name] = draw(name, **options)
        return copy.deepcopy(drawn[name])

    with patch.object(timm, "create_model", create):
        yield


@pytest.mark.parametrize("name", PAPERS)
def test_a_full_recipe_takes_a_step_on_the_papers_schedule(name, networks_drawn_once):
    kind, lr, steps, drop = published_schedule(name)
    few_rois = {"detector.rois": 8, "detector.rpn.test_counts": [100, 8]}
    is_rcnn = smoke(name).detector.type == "faster_rcnn"
    overrides = {"detector.backbone.pretrained": False, **(few_rois if is_rcnn else {})}
    recipe = load_recipe(name, "full", overrides)
    drop = round(drop * recipe.steps)
    assert recipe.steps == steps
    assert [recipe.learning_rate(n) for n in (drop - 1, drop)] == pytest.approx([lr, lr / 10])

    step = Step(Model(recipe, CLASSES), CPU)
    metrics = step(drop, [micro_batch(objects=[4], sizes=[(160, 160)])])
    assert type(step.optimizer) is kind
    assert all_finite(metrics.values()) and metrics["gradient_norm"] > 0
    assert [name for name, p in step.parameters.items() if p.grad is None] == []


@pytest.mark.parametrize("name", [name for name in model_names() if smoke(name).adapts])
def test_the_streams_may_differ_in_size(name):
    nodes = EVERY_TARGET_NODE if "nodes" in smoke(name).terms else {}
    target = random_batch(1, [2, 0, 1], sizes=[(64, 72)] * 3)
    batch = replace(micro_batch(), target=target, labelled=random_batch(2, [3], sizes=[(72, 64)]))
    metrics = Step(model_of(name, nodes), CPU)(9, [batch])
    assert all_finite(metrics.values()) and any("loss/labelled_" in key for key in metrics)


def test_labelled_target_images_get_the_general_augmentations_and_the_detectors_losses():
    model, labelled = model_of("steered_fcos"), random_batch(5, [3, 2])
    model.terms["rescale"].factor = 0.5
    batch = replace(micro_batch(), labelled=labelled)
    with patch.object(
        model.terms["strong"], "augment", lambda s, t: (replace(s, pixels=~s.pixels), t)
    ):
        found = model(batch.source, batch.target, 1.0, labelled).detection
    expected = View(model.detector, replace(labelled, pixels=~labelled.pixels)).losses()
    assert {name: found[f"labelled_{name}"] for name in expected} == expected


@pytest.mark.parametrize(
    ("images", "term", "progress", "learns"),
    [
        (4, "restyle", 0.5, True),
        (2, "restyle", 0.5, False),
        (4, "pixel", 0.5, False),
        (4, "pseudo_labels", 0.5, True),
        (4, "pseudo_labels", 0.7, False),
    ],
)
def test_norms_learn_from_enough_images_until_they_see_the_target(images, term, progress, learns):
    settings = {"detector.backbone.train_norms": True, "batch.images": images}
    model = model_of("source_only_dense", settings | {"terms": ["average", term]})
    model.train_at(progress)
    norms = [m for m in model.detector.modules() if isinstance(m, torch.nn.BatchNorm2d)]
    assert {norm.training for norm in norms} == {learns}
