"""Two real processes on gloo against one."""

import json
from contextlib import nullcontext

import pytest
import torch
from builders import EVERY_TARGET_NODE, LEARNS_SQUARES, squares
from commands import assert_same_weights
from ranks import ON_TWO_ONLY, run_ranks

from shiftdet.errors import ShiftdetError
from shiftdet.evaluation.metrics import score
from shiftdet.training import checkpoints
from shiftdet.training.model import uses_bf16
from shiftdet.training.monitoring.history import read_history
from shiftdet.training.weights import load_predictor
from shiftdet.training.workers import Workers

FIVE_STEPS = {"steps": 5, "cagrad.enabled": True}
LIVE_NORMS = {"detector.backbone.train_norms": True, "batch.images": 4}
SELF_TRAINING = {"terms": ["average", "pseudo_labels"], "pseudo_labels.start": 0.9}
RUNS = {
    "muon": ("source_only_fcos", {"steps": 5, "optimizer.name": "muon"} | LIVE_NORMS),
    "daf": ("daf", FIVE_STEPS),
    "csda_fcos": ("csda_fcos", FIVE_STEPS | EVERY_TARGET_NODE),
    "sfa": ("sfa", FIVE_STEPS),
    "compiled": ("daf", FIVE_STEPS | {"compile": True}),
    "scored": ("source_only_fcos", LEARNS_SQUARES | LIVE_NORMS | SELF_TRAINING),
    "phases": ("idf", FIVE_STEPS),
    "plain_sum": ("maf", {"steps": 5, "cagrad.probe_every": 2}),
    "idle_term": ("daf", FIVE_STEPS | {"terms": ["moody"]}),
    "projects_first": ("daf", FIVE_STEPS),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """`one/NAME` and `two/NAME` hold each run."""
    folder = tmp_path_factory.mktemp("workers")
    run_ranks(RUNS, squares(), folder)
    return folder


def difference(folder, name, name_on_two=None):
    """How far apart one worker and two end, as a fraction of how far the weights moved."""
    one, two = (
        torch.load(checkpoints.newest_checkpoint(run))["model"]
        for run in (folder / "one" / name, folder / "two" / (name_on_two or name))
    )
    start = torch.load(folder / f"{name}.start")
    moved, apart = (
        torch.cat([(one[key] - other[key]).flatten() for key in start]).norm()
        for other in (start, two)
    )
    return apart / moved


@pytest.mark.parametrize(
    "name", [name for name in RUNS if name not in (*ON_TWO_ONLY, "projects_first")]
)
def test_one_worker_and_two_give_the_same_run(folder, name):
    assert difference(folder, name) < 0.01
    one, two = (read_history(folder / workers / name) for workers in ("one", "two"))
    for ours, theirs in zip(one, two, strict=True):
        keys = [key for key in ours if not key.startswith("throughput/")]
        assert [theirs[key] for key in keys] == pytest.approx([ours[key] for key in keys], rel=1e-3)


def test_workers_that_divide_the_scoring_get_the_scores_of_one(folder):
    domains, run = squares(), folder / "two" / "scored"
    alone = score(domains.val, list(load_predictor(run, "cpu").predict(domains.val)))
    assert alone.map50 > 0
    assert json.loads((run / "scores.json").read_text())["map50"] == pytest.approx(alone.map50)


def test_workers_freeze_the_same_norms_so_a_resume_changes_nothing(folder):
    assert_same_weights(folder / "two" / "scored", folder / "two" / "resumed")


def test_two_compiled_workers_end_where_one_plain_worker_does(folder):
    assert difference(folder, "daf", "compiled") < 0.01


def test_projecting_before_the_reduction_would_fail_that_test(folder):
    assert difference(folder, "projects_first") > 0.01


@pytest.mark.parametrize(
    ("built", "card", "advice"),
    [
        (["sm_75", "sm_80", "sm_90", "compute_120"], (7, 0), "cu126"),  # a V100
        (["sm_50", "sm_60", "sm_90"], (12, 0), "cu130"),
        (["sm_75", "sm_86"], (8, 9), None),  # runs the kernels of its generation
        (["sm_90a", "compute_90"], (12, 0), None),  # compiles the PTX
    ],
)
def test_a_card_without_kernels_is_refused_with_the_install_that_works(
    built, card, advice, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: card)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Some Card")
    refusal = pytest.raises(ShiftdetError, match=f"Some Card.*whl/{advice}")
    with refusal if advice else nullcontext():
        assert Workers.current("cuda").device.type == "cuda"


def test_loader_threads_follow_the_workers_own_cores():
    assert [Workers(torch.device("cuda"), cores=n).loader_threads for n in (1, 3, 64)] == [1, 3, 8]


def test_bf16_weights_predict_in_fp32_on_a_card_without_bf16(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    assert not uses_bf16("bf16", torch.device("cuda", 7), predicting=True)
