"""A score's mean and spread over seeds, and its paired difference to a baseline's."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean, stdev

from scipy.special import stdtrit

BySeed = Mapping[int, float]
NOTHING = "\N{EN DASH}"


@dataclass(frozen=True)
class Spread:
    mean: float | None
    deviation: float | None  # the sample's standard deviation; None with one seed
    seeds: int

    @classmethod
    def of(cls, scores: BySeed) -> Spread:
        values = list(scores.values())
        return cls(
            fmean(values) if values else None, stdev(values) if values[1:] else None, len(values)
        )

    @classmethod
    def of_difference(cls, scores: BySeed, baseline: BySeed) -> Spread:
        return cls.of(paired_differences(scores, baseline))

    @property
    def interval(self) -> tuple[float, float] | None:
        """Student's 95% interval of the mean."""
        if self.mean is None or self.deviation is None:
            return None
        reach = float(stdtrit(self.seeds - 1, 0.975)) * self.deviation / math.sqrt(self.seeds)
        return self.mean - reach, self.mean + reach

    def as_score(self) -> str:
        spread = "" if self.deviation is None else f" \N{PLUS-MINUS SIGN} {self.deviation:.1f}"
        return NOTHING if self.mean is None else f"{self.mean:.1f}{spread}"

    def as_difference(self) -> str:
        ends = " ({} to {})".format(*map(_signed, self.interval)) if self.interval else ""
        return NOTHING if self.mean is None else _signed(self.mean) + ends

    def verdict(self) -> str:
        if self.interval is None:
            return "one seed" if self.seeds else ""
        low, high = self.interval
        return "gain" if low > 0 else "loss" if high < 0 else "within noise"


def paired_differences(scores: BySeed, baseline: BySeed) -> BySeed:
    return {seed: scores[seed] - baseline[seed] for seed in scores if seed in baseline}


def _signed(value: float) -> str:
    return f"{value:+z.1f}".replace("-", "\N{MINUS SIGN}")
