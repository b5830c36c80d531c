"""A search space file: which settings a sweep varies, and how it picks their values."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import resources
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from shiftdet.errors import ShiftdetError
from shiftdet.paths import local_path
from shiftdet.report.trials import TrialResult
from shiftdet.settings import flatten, parse, read_yaml

MAX_TRIALS = 10_000
Point = dict[str, Any]  # a value for each swept setting


@dataclass(frozen=True, kw_only=True)
class Range:
    low: float
    high: float
    log: bool = False
    integer: bool = False

    def distribution(self) -> BaseDistribution:
        if self.integer:
            return IntDistribution(math.ceil(self.low), math.floor(self.high), log=self.log)
        return FloatDistribution(self.low, self.high, log=self.log)

    def examples(self) -> list[Any]:
        """Both ends and, so that a setting for whole numbers refuses it early, a fraction."""
        if self.integer:
            return [math.ceil(self.low), math.floor(self.high)]
        return [self.low, self.high, self.low + (self.high - self.low) / math.pi]


@dataclass(frozen=True, kw_only=True)
class SearchSpace:
    sweep: dict[str, list[Any] | Range]
    model: str = "csda_fcos"
    set: dict[str, Any] = field(default_factory=dict)  # fixed for every trial
    by_model: dict[str, dict[str, list[Any]]] = field(default_factory=dict)  # more to sweep
    seeds: int = 1
    samples: int | None = None  # how many points Optuna draws; without it, the whole grid
    early_stopping: bool = False
    published: dict[str, dict[float, float]] = field(default_factory=dict)

    def for_model(self, model: str) -> SearchSpace:
        return replace(self, model=model, sweep={**self.sweep, **self.by_model.get(model, {})})

    @property
    def size(self) -> int:
        """The number of points."""
        return self.samples or math.prod(map(len, self._values().values()))

    def _values(self) -> dict[str, list[Any]]:
        return {
            key: values.examples() if isinstance(values, Range) else values
            for key, values in self.sweep.items()
        }

    def _distributions(self) -> dict[str, BaseDistribution]:
        # Optuna draws the index of a choice, so that a choice may be a list or a mapping.
        return {
            key: values.distribution()
            if isinstance(values, Range)
            else CategoricalDistribution(range(len(values)))
            for key, values in self.sweep.items()
        }

    def grid(self) -> list[Point]:
        values = self._values()
        return [dict(zip(values, p, strict=True)) for p in itertools.product(*values.values())]

    def probes(self) -> Iterator[Point]:
        """Points to check before the sweep starts: the grid, or each choice and each bound once."""
        if self.samples is None:
            yield from self.grid()
            return
        values = self._values()
        first = {key: choices[0] for key, choices in values.items()}
        yield from (first | {key: value} for key, choices in values.items() for value in choices)

    def draw(self, ended: Sequence[TrialResult], seed: int) -> Point:
        """Optuna's next point, from a study built anew, so that a resume restores nothing."""
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        distributions = self._distributions()
        study = optuna.create_study(
            direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed)
        )
        choices = {key: values for key, values in self.sweep.items() if isinstance(values, list)}
        for trial in ended:
            if trial.score is None:
                continue
            indices = {key: values.index(trial.settings[key]) for key, values in choices.items()}
            outcome: Mapping[str, Any] = (
                {"value": trial.score}
                if trial.status == "finished"
                else {
                    "state": optuna.trial.TrialState.PRUNED,
                    "intermediate_values": {trial.step: trial.score},
                }
            )
            study.add_trial(
                optuna.create_trial(
                    params=trial.settings | indices, distributions=distributions, **outcome
                )
            )
        drawn = study.ask(distributions).params
        return {
            key: choices[key][drawn[key]] if key in choices else drawn[key] for key in self.sweep
        }

    def check(self) -> None:
        """Refuse a space that cannot be run, whatever the recipe."""
        if not self.sweep:
            raise ShiftdetError("`sweep` is empty. Give it a setting, as in `safe.beta: [10, 20]`.")
        if self.seeds < 1 or (self.samples is not None and self.samples < 1):
            raise ShiftdetError("`seeds` and `samples` must be 1 or more.")
        if "seed" in self.sweep:
            raise ShiftdetError("The best seed means nothing. Use `seeds: N` to repeat each trial.")
        for key, values in self.sweep.items():
            if key in flatten(self.set):
                raise ShiftdetError(f"{key} is both swept and set. Remove one of the two.")
            if isinstance(values, list):
                if not values:
                    raise ShiftdetError(f"{key} has no values. List at least one.")
            elif self.samples is None:
                raise ShiftdetError(f"{key} is a range. Add `samples: N`, or list its values.")
            else:
                try:
                    values.distribution()
                except ValueError as error:
                    raise ShiftdetError(f"{key} has an impossible range: {error}") from None
        if self.size * self.seeds > MAX_TRIALS:
            raise ShiftdetError(
                f"It has {self.size * self.seeds:,} trials, and the limit is {MAX_TRIALS:,}. "
                "List fewer values, or draw some of the points with `samples: N`."
            )


def space_names() -> list[str]:
    files = resources.files("shiftdet.search_spaces").iterdir()
    return sorted(file.name.removesuffix(".yaml") for file in files if file.name.endswith(".yaml"))


def load_space(space: str | Path) -> SearchSpace:
    """Read a bundled space by name, or a YAML file."""
    if space in space_names():
        path = Path(str(resources.files("shiftdet.search_spaces") / f"{space}.yaml"))
    elif not (path := local_path(space, "SPACE")).is_file():
        raise ShiftdetError(
            f"There is no search space {space}. "
            f"Name a YAML file or one of: {', '.join(space_names())}."
        )
    content = read_yaml(path)
    try:
        parsed = parse(SearchSpace, content)
        for key, values in content["sweep"].items():
            if isinstance(values, dict):
                parse(Range, values, key)  # refuses a misspelt key
        return parsed
    except ShiftdetError as error:
        raise ShiftdetError(f"{path}: {error}") from None
