from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from builders import LEARNS_SQUARES, micro_batch, model_of, smoke, squares
from commands import assert_same_weights

from shiftdet.adaptation.self_training.pseudo_labels import PseudoLabelSettings
from shiftdet.adaptation.term import View
from shiftdet.data.domains import read_domains
from shiftdet.errors import ShiftdetError
from shiftdet.evaluation.predictions import Prediction
from shiftdet.training import checkpoints, consensus, labelling
from shiftdet.training.loop import fit
from shiftdet.training.model import fetch_pretrained
from shiftdet.training.monitoring.history import read_history
from shiftdet.training.workers import Workers


def test_sure_detections_become_labels_by_class_name_and_doubtful_ones_ignore_regions(
    tiny_scenes, tmp_path, monkeypatch
):
    boxes = np.arange(20, dtype=np.float32).reshape(5, 4)
    found = Prediction(boxes, np.array([0.9, 0.5, 0.5, 0.3, 0.9]), np.array([0, 0, 1, 0, 2]))
    labeller = SimpleNamespace(
        classes=("Bus", "car", "tram"),
        class_thresholds=(0.8, 0.4, 0.4),
        predict=lambda _, indices: [found] * len(indices),
    )
    monkeypatch.setattr(labelling, "load_predictor", lambda *_: labeller)
    recipe = smoke("dino_teacher", {"labeller.weights": str(tmp_path)})
    with_own_labels = read_domains(tiny_scenes.source, None, None).source

    def label(*classes):
        return labelling.target_to_train_on(
            recipe, with_own_labels, classes, Workers.current("cpu")
        )

    objects = label("car", "bus").objects(3)
    assert objects.boxes.tolist() == boxes[:3].tolist()
    assert (objects.labels.tolist(), objects.crowd.tolist()) == ([1, 1, 0], [False, True, False])
    with pytest.raises(ShiftdetError, match="lacks the classes van"):
        label("car", "van")


def test_the_student_learns_those_labels_and_no_other_term_sees_them():
    model = model_of("source_only_fcos", {"terms": ["labeller"], "labeller.weight": 2})
    batch = micro_batch(model_labels=(2, 4))
    assert model.augment(batch, 1.0).views["target"].batch.targets is None
    found = model(batch.source, batch.target, 1.0).detection
    for name, loss in View(model.detector, batch.target).losses().items():
        assert found[f"labeller_{name}"] == 2 * loss


def test_a_missing_labeller_is_named_before_training(tmp_path):
    with pytest.raises(ShiftdetError, match=r"labeller\.weights=RUN"):
        fetch_pretrained([smoke("dino_teacher")])
    with pytest.raises(ShiftdetError, match="nowhere does not exist"):
        fetch_pretrained([smoke("dino_teacher", {"labeller.weights": str(tmp_path / "nowhere")})])


def test_self_training_resumes_with_its_labels_and_reads_no_target_label(tmp_path):
    terms = {"terms": ["average", "pseudo_labels"]}
    fast = {"optimizer.name": "muon", "detector.backbone.train_norms": True, "batch.images": 4}
    recipe, domains = smoke("source_only_fcos", LEARNS_SQUARES | terms | fast), squares()
    workers, whole, resumed = Workers.current("cpu"), tmp_path / "whole", tmp_path / "resumed"
    fit(recipe, replace(domains, target=domains.val), whole, workers)
    for until in (23, None):
        fit(
            recipe,
            replace(domains, target=domains.val.without_labels()),
            resumed,
            workers,
            until=until,
        )
    assert_same_weights(whole, resumed)
    assert [row.get("loss/pseudo_box", 0) > 0 for row in read_history(whole)].index(True) == 21
    held = torch.load(checkpoints.newest_checkpoint(whole))["model"]
    assert sorted(held["terms.pseudo_labels._extra_state"]["rows"].tolist()) == [0, 1, 2, 3]


def labels_of(monkeypatch, target, scores, **settings):
    recipe = smoke("source_only_fcos", {"steps": 100, "terms": ["average", "pseudo_labels"]})
    count = len(scores)
    found = Prediction(np.tile([0, 0, 9, 9.0], (count, 1)), np.array(scores), np.zeros(count, int))
    monkeypatch.setattr(consensus, "predict", lambda _, __, rows: [found] * len(rows))
    predictor = SimpleNamespace(recipe=recipe, detector=None, classes=("a",))
    own = PseudoLabelSettings(**settings)
    return labelling.pseudo_labels(own, predictor, target, Workers.current("cpu"))


def test_no_more_of_a_large_target_is_labelled_than_the_steps_pay_for(monkeypatch):
    target = squares().target
    target = replace(target, table=target.table.take(np.arange(10_000) % 4))
    labels = labels_of(monkeypatch, target, [0.9], start=0.75)
    assert len(labels["rows"]) == 31  # half of 25 steps of 8 images, at 3.25 passes an image


def test_only_a_models_surest_detections_become_its_own_labels(monkeypatch):
    # The class's threshold is 0.6, so labels start at 0.75 and ignore regions at 0.375.
    scores = [1, 1, 0.76, 0.74, 0.38, 0.37]
    labels = labels_of(monkeypatch, squares().target, scores, strictness=1.25, doubt=0.5)
    assert labels["doubtful"][labels["owners"] == 0].tolist() == [False] * 3 + [True] * 2
