"""Estimates with 95% intervals, from observations that come in documents.

Questions on one document can fail together. So an interval for questions covers both the one that
independent questions would have, and Student's over the documents' means.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

_Z = 1.96

Groups = Sequence[Sequence[float]]  # a value for each observation of each document


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float | None  # None if the data set no bound

    def __format__(self, spec: str) -> str:
        high = "inf" if self.high is None else format(self.high, spec)
        return f"{self.value:{spec}} [{self.low:{spec}}, {high}]"


def _margin(groups: Groups) -> float:
    """Student's margin of error over the documents' means. With one document it is infinite."""
    from scipy.special import stdtrit  # of the extra `tools`

    if (count := len(groups)) < 2:
        return math.inf
    return float(stdtrit(count - 1, 0.975)) * stdev(map(fmean, groups)) / math.sqrt(count)


def _pooled(groups: Groups) -> list[float]:
    return [value for group in groups for value in group]


def _covering(groups: Groups, centre: float, margin: float, least: float) -> Estimate:
    """Widen an interval for independent questions until it covers Student's too."""
    value, between = fmean(_pooled(groups)), _margin(groups)
    low, high = min(centre - margin, value - between), max(centre + margin, value + between)
    return Estimate(value, max(low, least), min(high, 1.0))


def proportion(groups: Groups) -> Estimate:
    """Estimate the share of ones. For independent questions, the interval is Wilson's."""
    ones, count = sum(values := _pooled(groups)), len(values)
    margin = _Z * math.sqrt(ones * (count - ones) / count + _Z**2 / 4) / (count + _Z**2)
    return _covering(groups, (ones + _Z**2 / 2) / (count + _Z**2), margin, 0.0)


def paired_change(groups: Groups) -> Estimate:
    """Estimate the mean of gains (1), losses (-1) and ties (0), as Bonett and Price do."""
    count = len(values := _pooled(groups)) + 2
    gained, lost = (values.count(1) + 1) / count, (values.count(-1) + 1) / count
    margin = _Z * math.sqrt((gained + lost - (gained - lost) ** 2) / count)
    return _covering(groups, gained - lost, margin, -1.0)


def positive_mean(groups: Groups) -> Estimate:
    """Estimate a mean that cannot be negative, such as KL, with Student's interval."""
    value, margin = fmean(_pooled(groups)), _margin(groups)
    return Estimate(value, max(0.0, value - margin), value + margin if margin < math.inf else None)
