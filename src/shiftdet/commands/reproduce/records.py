"""What the tables are rebuilt from, beside the runs: each study's rows, and the runs that failed.

With these, a later call keeps a table true even if it lacks that study's file or plug-in.
"""

from dataclasses import dataclass
from pathlib import Path

from shiftdet.atomic import write_json
from shiftdet.commands.reproduce.plan import Plan
from shiftdet.commands.reproduce.protocol import papers_protocol, uses_voc07
from shiftdet.commands.reproduce.studies import Study
from shiftdet.data.benchmarks.scenarios import SCENARIOS
from shiftdet.errors import ShiftdetError
from shiftdet.experiments.runs.folders import FORMAT_VERSION, MANIFEST, read_json
from shiftdet.report.study_tables import Setting
from shiftdet.settings import flatten

RECORD, FAILURES = "study.json", "failures.json"


@dataclass(frozen=True)
class Cell:
    """A row in one scenario."""

    stem: str  # of its runs' folders
    voc07: bool
    oracle: bool
    obstacle: str | None
    differences: list[str]  # from the papers


@dataclass(frozen=True)
class Record:
    study: Study
    settings: dict[str, Setting]  # by scenario
    cells: dict[str, dict[str, Cell]]  # by scenario and variant
    format_version: int = FORMAT_VERSION


@dataclass(frozen=True)
class _Failures:
    errors: dict[str, str]  # by the run's name
    format_version: int = FORMAT_VERSION


def record_studies(plan: Plan) -> dict[str, Record]:
    """The record of every study that this call or an earlier one chose."""
    present = sorted(path.parent.name for path in plan.folder.glob(f"studies/*/{MANIFEST}"))
    records = {}
    for name in dict.fromkeys([*(name for name in plan.studies if name in present), *present]):
        path = plan.folder / "studies" / name / RECORD
        if _is_planned(plan, name):
            write_json(path, _record(plan, plan.studies[name]))
        if path.exists():
            records[name] = read_json(path, Record)
    return records


def _is_planned(plan: Plan, name: str) -> bool:
    try:
        plan.check(name)
    except KeyError, ShiftdetError:  # its file is not given, or its rows would be mislabelled
        return False
    return True


def _record(plan: Plan, study: Study) -> Record:
    def cell(scenario: str, variant: str) -> Cell:
        found, model = plan.experiment(scenario, variant), plan.variants[variant].model
        voc07, notes = uses_voc07(found.recipe), papers_protocol().notes(model, found.recipe)
        return Cell(found.stem, study.voc07 and voc07, found.oracle, found.obstacle, notes)

    def setting(scenario: str) -> Setting:
        published = SCENARIOS[scenario].title if scenario in SCENARIOS else ""
        return Setting(plan.pairs[scenario].title, published, plan.preset, flatten(plan.settings))

    return Record(
        study,
        {scenario: setting(scenario) for scenario in study.scenarios},
        {s: {variant: cell(s, variant) for variant in study.variants} for s in study.scenarios},
    )


def read_failures(folder: Path) -> dict[str, str]:
    path = folder / FAILURES
    return read_json(path, _Failures).errors if path.exists() else {}


def write_failures(folder: Path, errors: dict[str, str]) -> None:
    write_json(folder / FAILURES, _Failures(errors))
