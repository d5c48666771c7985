"""What to measure: the size and number of the requests."""

import itertools
import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Self

from nsa_backend._tools.harness.cases import K
from nsa_backend._tools.limits import (
    MAX_LENGTH,
    MAX_LOADS,
    MAX_POINT_TOKENS,
    MAX_POINTS,
    MAX_REQUESTS,
    check_limit,
)

SYNTAX = "IN:OUT:CONCURRENCY[:REQUESTS][@TEMPERATURE]"
_ROUNDS = 3
_WARM_UP_INPUT, _WARM_UP_OUTPUT = 32 * K, 8


@dataclass(frozen=True)
class Point:
    """One load: `requests` requests of one size, `concurrency` of them at a time."""

    input_tokens: int
    output_tokens: int
    concurrency: int
    requests: int
    temperature: float = field(default=0.0, kw_only=True)

    @property
    def length(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def load(self) -> tuple[int, int, float]:
        """What the points on one curve of the plot share."""
        return self.concurrency, self.output_tokens, self.temperature

    def warm_up(self) -> Self:
        """The load that warms a server up for this one: a short round at the same concurrency."""
        return replace(
            self,
            input_tokens=min(self.input_tokens, _WARM_UP_INPUT),
            output_tokens=min(self.output_tokens, _WARM_UP_OUTPUT),
            requests=self.concurrency,
        )

    def __str__(self) -> str:
        sizes = f"{format_count(self.input_tokens)}:{self.output_tokens}:{self.concurrency}"
        return f"{sizes}@{self.temperature:g}" if self.temperature else sizes


def check_points(points: Collection[Point]) -> None:
    """Refuse more than can be run and plotted."""
    check_limit("the number of points", len(points), MAX_POINTS)
    loads = len({point.load for point in points})
    check_limit("the number of mixes of OUT, CONCURRENCY and TEMPERATURE", loads, MAX_LOADS)
    for point in points:
        if min(point.input_tokens, point.output_tokens, point.concurrency) < 1:
            raise ValueError(f"point {point} has a count that is under 1")
        check_limit(f"the length of point {point}", point.length, MAX_LENGTH)
        check_limit(f"the number of requests of point {point}", point.requests, MAX_REQUESTS)
        tokens = point.length * point.requests
        check_limit(f"the number of tokens of point {point}", tokens, MAX_POINT_TOKENS)


def format_count(count: int) -> str:
    return str(count) if count % K else f"{count // K}k"


def _parse_count(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]*[kK]?", text):
        raise ValueError(f"{text!r} is not a count such as 64 or 8k")
    return int(text) if text.isdigit() else int(text[:-1]) * K


def _parse_temperature(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,3}(\.[0-9]+)?", text):
        raise ValueError(f"{text!r} is not a temperature such as 0 or 0.7")
    return float(text)


def parse_points(text: str) -> list[Point]:
    """Parse `SYNTAX`, where each field may be a list with commas, into every combination."""
    try:
        sizes, at, sampling = text.partition("@")
        fields = [[_parse_count(item) for item in part.split(",")] for part in sizes.split(":")]
        if len(fields) not in (3, 4):
            raise ValueError(f"expected {SYNTAX}")
        temperatures = [*map(_parse_temperature, sampling.split(","))] if at else [0.0]
        count = math.prod(map(len, fields)) * len(temperatures)
        check_limit("the number of points", count, MAX_POINTS)
        points = [
            Point(prompt, output, at_once, *requests or [_ROUNDS * at_once], temperature=each)
            for each in temperatures
            for prompt, output, at_once, *requests in itertools.product(*fields)
        ]
        if any(point.requests < point.concurrency for point in points):
            raise ValueError("there are too few requests to reach that concurrency")
    except ValueError as error:
        raise ValueError(f"bad point {text!r}: {error}") from None
    return points
