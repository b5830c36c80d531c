import csv
import runpy
import shutil
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
from commands import mlflow_run, mlflow_runs, snapshot
from layouts import write_benchmarks

import shiftdet
from shiftdet.adaptation.catalogue import TERMS
from shiftdet.commands.reproduce import training
from shiftdet.errors import ShiftdetError
from shiftdet.experiments.process import keeping_handler
from shiftdet.plugins import LOADED

ROOT = Path(__file__).parents[2]


def read_table(out, study, name):
    with (out / "studies" / study / f"{name}.csv").open() as file:
        return {row["method"]: row for row in csv.DictReader(file)}


def test_a_dry_run_lists_each_run_once_and_the_missing_archives(tmp_path):
    root = write_benchmarks(tmp_path / "data")
    options = {"data_root": root, "out": tmp_path / "out", "preset": "full", "dry_run": True}
    chosen = {"only": ["csda_table_2", "csda_figure_4"], "seeds": 2}
    # Six models and two ablations in two scenarios, less the two oracles that those share.
    assert len(shiftdet.reproduce(**options, **chosen).runs) == 2 * (2 * 8 - 2)
    shutil.rmtree(root / "kitti" / "training" / "label_2")
    plan = shiftdet.reproduce(**options, **chosen)
    assert {name for name, state in plan.runs.items() if state == "no data"} == {
        name for name in plan.runs if name.startswith("kitti")
    }
    assert len(plan.missing) == 1 and "data_object_label_2.zip" in plan.missing[0]
    assert not (tmp_path / "out").exists()
    with pytest.raises(ShiftdetError, match="Did you mean 'cagrad_table_1'"):
        shiftdet.reproduce(**options, only=["cagrad_tabel_1"])


@pytest.mark.slow
def test_a_study_runs_from_the_benchmarks_own_layouts(shared_ray, tmp_path):
    root, out = write_benchmarks(tmp_path / "data"), tmp_path / "out"
    options = {
        "data_root": root,
        "out": out,
        "preset": "smoke",
        "seeds": 2,
        "settings": {"steps": 2},
    }
    options["only"] = ["csda_table_2", "csda_figure_5", "source_only_fcos"]
    blocked = out / "runs" / "kitti_to_cityscapes-source_only_fcos-seed1"
    shiftdet.reproduce(**options | {"only": ["csda_figure_5", "source_only_fcos"], "seeds": 1})
    first = snapshot(out / "runs")
    blocked.mkdir()
    (blocked / "notes.txt").write_text("mine")

    with pytest.raises(ShiftdetError, match=r"1 of 8 runs failed.*notes\.txt"):
        shiftdet.reproduce(**options)
    assert first.items() <= snapshot(out / "runs").items()
    kitti, sim10k = (
        read_table(out, "csda_table_2", f"{n}_to_cityscapes") for n in ("kitti", "sim10k")
    )
    assert (kitti["Source-only FCOS"]["remark"], kitti["Source-only FCOS"]["seeds"]) == (
        "1 of 2 failed",
        "1",
    )
    assert (kitti["CSDA on FCOS"]["remark"], kitti["CSDA on FCOS"]["published"]) == (
        "not run",
        "48.6",
    )
    assert kitti["Oracle FCOS"]["mean"] == sim10k["Oracle FCOS"]["mean"] != ""
    assert {row["is_reproduction"] for row in kitti.values()} == {"False"}
    assert "other numbers of images" in kitti["Oracle FCOS"]["our_data"]
    assert "not a reproduction" in (out / "report.html").read_text()
    assert mlflow_run(out / "studies" / "csda_table_2").info.status == "FAILED"

    tables = snapshot(out / "studies" / "csda_table_2")
    for only in (options["only"], ["csda_figure_5", "source_only_fcos"]):
        shiftdet.reproduce(**options | {"only": only, "seeds": 1})
    for path, content in snapshot(out / "studies" / "csda_table_2").items():
        assert path.suffix == ".json" or content == tables[path]

    shutil.rmtree(blocked)
    assert set(shiftdet.reproduce(**options).runs.values()) == {"done"}
    runs = mlflow_runs(out)
    names = {run.info.run_id: run.info.run_name for run in runs}
    parents = Counter(names.get(run.data.tags.get("mlflow.parentRunId")) for run in runs)
    assert parents == {None: 3, "csda_table_2": 6, "csda_figure_5": 2}
    assert {run.info.status for run in runs} == {"FINISHED"}


def test_every_kind_of_figure_is_drawn_for_a_pair_of_ones_own(shared_ray, tiny_scenes, tmp_path):
    figures = [
        "cagrad_figures_2_and_7",
        "cagrad_figure_5",
        "cagrad_figure_6b",
        "csda_figure_4",
        "csda_table_5",
    ]
    models = [
        "daf_cagrad_all",
        "idf_cagrad_all",
        "csda_baseline",
        "csda_sgff",
        "csda_beta_5",
        "oracle_fcos",
    ]
    data = {
        "source": tiny_scenes.source,
        "target": tiny_scenes.target / "images",
        "val": tiny_scenes.target_val,
    }
    plan = shiftdet.reproduce(
        **data,
        out=tmp_path,
        preset="smoke",
        seeds=1,
        settings={"steps": 2},
        only=[*figures, "csda_table_3", *models],
    )
    assert Counter(plan.runs.values()) == {"done": 5, "no target labels": 1}
    for study in figures:
        assert (tmp_path / "studies" / study / "figures" / f"{study}_1.pdf").stat().st_size
    oracle = read_table(tmp_path, "csda_table_3", "cityscapes_to_foggy")["Oracle"]
    assert (oracle["remark"], oracle["mean"]) == ("no target labels", "")
    for suffix in ("csv", "md", "tex"):
        table = tmp_path / "studies" / "csda_table_5" / f"cityscapes_to_foggy.{suffix}"
        assert "uses the target's labels" in table.read_text()
        assert "each run's last model" in table.read_text()
    with pytest.raises(ShiftdetError, match="different run"):
        shiftdet.reproduce(out=tmp_path, preset="smoke", settings={"steps": 2})


def test_adding_a_data_set_keeps_the_oracle_that_it_shares(shared_ray, tmp_path):
    root, out = write_benchmarks(tmp_path / "data"), tmp_path / "out"
    options = {"data_root": root, "out": out, "preset": "smoke", "settings": {"steps": 2}}
    options |= {"only": ["csda_table_2", "oracle_fcos"], "seeds": 1}
    (root / "sim10k").rename(tmp_path / "sim10k")
    shiftdet.reproduce(**options)
    # Version 0.1 named the oracle after the first scenario that had its data.
    (trained,) = (out / "runs").iterdir()
    trained.rename(out / "runs" / "kitti_to_cityscapes-oracle_fcos-seed0")
    before = snapshot(out / "runs")

    (tmp_path / "sim10k").rename(root / "sim10k")
    assert [*shiftdet.reproduce(**options).runs.values()] == ["done"]
    assert snapshot(out / "runs") == before
    oracle = read_table(out, "csda_table_2", "sim10k_to_cityscapes")["Oracle FCOS"]
    assert (oracle["seeds"], oracle["trained_on_target_labels"]) == ("1", "True")


def pair_of(scenes):
    return {"source": scenes.source, "target": scenes.target, "val": scenes.target_val}


def test_the_example_study_runs_its_plug_in_beside_a_finished_baseline(
    shared_ray, tiny_scenes, tmp_path, monkeypatch, request
):
    options = pair_of(tiny_scenes) | {"out": tmp_path, "preset": "smoke", "seeds": 1}
    baseline = {"only": ["csda_table_1", "source_only_fcos"], "settings": {"steps": 2}}
    shiftdet.reproduce(**options, **baseline)
    before = snapshot(tmp_path / "runs")

    def unload():
        TERMS.pop("moments", None)
        LOADED.clear()

    request.addfinalizer(unload)
    options_given = options | {"set": "steps=2", "only": "moments"}
    options_given["plugin"] = ROOT / "examples" / "moment_matching.py"
    options_given["study"] = ROOT / "examples" / "moment_study.yaml"
    monkeypatch.setattr(sys, "argv", ["", *(f"--{k}={v}" for k, v in options_given.items())])
    monkeypatch.setenv("RAY_ADDRESS", "")  # the script would otherwise leave one behind
    with keeping_handler(signal.SIGTERM), pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(str(ROOT / "pipelines" / "reproduce.py"), run_name="__main__")
    assert before.items() <= snapshot(tmp_path / "runs").items()
    table = read_table(tmp_path, "moment_matching", "cityscapes_to_foggy")
    ours = table["Moment matching on FCOS"]
    assert (ours["seeds"], ours["baseline"]) == ("1", "Source-only FCOS") and ours["difference"]
    assert (table["CSDA on FCOS"]["published"], table["CSDA on FCOS"]["seeds"]) == ("45.8", "0")

    unload()  # a call that knows neither file still keeps that table true
    shiftdet.reproduce(**options | {"seeds": 2}, **baseline)
    table = read_table(tmp_path, "moment_matching", "cityscapes_to_foggy")
    assert table["Source-only FCOS"]["seeds"] == "2"
    assert ours.items() <= table["Moment matching on FCOS"].items()
    assert "Moment matching in fog" in (tmp_path / "report.html").read_text()


OWN_STUDY = """
scenarios:
  fog: {source: scenes/source, target: scenes/target, val: scenes/target_val, set: {steps: 2}}
variants:
  quick: {model: source_only_fcos, set: {optimizer.lr: %s}}
  endless: {model: source_only_fcos, set: {steps: 1000000}}
studies:
  mine:
    scenarios: [fog]
    rows: [{name: Endless, run: endless, ablation: true}, {name: Quick, run: quick}]
"""


def test_tables_are_kept_up_to_ctrl_c_and_hours_end_on_time(
    shared_ray, tiny_scenes, tmp_path, monkeypatch
):
    (tmp_path / "scenes").symlink_to(tiny_scenes.source.parent)
    study, out = tmp_path / "study.yaml", tmp_path / "out"
    options = {"study": study, "out": out, "preset": "smoke", "seeds": 1}
    study.write_text(OWN_STUDY % 0.001)

    def interrupt(*lines):
        if "AP50" in "".join(lines):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(training, "say", interrupt)
        shiftdet.reproduce(**options)
    assert read_table(out, "mine", "fog")["Quick"]["seeds"] == "1"

    began = time.monotonic()
    plan = shiftdet.reproduce(**options, hours=5 / 3600)
    assert time.monotonic() - began < 120  # the run would take hours
    assert plan.runs == {"fog-quick-seed0": "done", "fog-endless-seed0": "to do"}
    assert read_table(out, "mine", "fog")["Endless"]["remark"] == "unfinished"
    assert mlflow_run(out / "studies" / "mine").info.status == "KILLED"

    study.write_text(OWN_STUDY % 0.003)  # an edited variant is another run
    plan = shiftdet.reproduce(**options, dry_run=True, only="quick")
    assert plan.runs == {"fog-quick-v2-seed0": "to do"}
    cost = plan.estimate()
    assert (cost.steps, len(cost.ends)) == (2, 1) and 0 < cost.seconds < 600
    assert not (out / "runs" / "fog-quick-v2-seed0").exists()
