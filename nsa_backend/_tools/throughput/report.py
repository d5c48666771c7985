"""The results of a sweep, as JSON and as a table."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple, Self

from .points import Point

FORMAT_VERSION = 1
Row = Mapping[str, Any]


class Metric(NamedTuple):
    key: str
    title: str
    unit: str


METRICS = (
    Metric("first_token_ms", "First token", "ms"),
    Metric("between_tokens_ms", "Between tokens", "ms"),
    Metric("output_tokens_per_second", "Output", "tokens/s"),
)


def point_of(row: Row) -> Point:
    return Point(*(row[key.name] for key in fields(Point)))


@dataclass
class Report:
    model: str
    arguments: list[str]
    backends: dict[str, Any]
    device: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            saved = json.loads(path.read_bytes())
            if (found := saved["format_version"]) != FORMAT_VERSION:
                raise ValueError(f"its format_version is {found}, not {FORMAT_VERSION}")
            report = cls(*(saved[key.name] for key in fields(cls)))
            if not (report.rows and report.backends):
                raise ValueError("it has no results")
            report.format_table()  # which reads every field of every row
        except (ValueError, TypeError, KeyError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"cannot use the throughput report {path}: {problem}") from None
        return report

    def write(self, path: Path) -> None:
        """Atomically, so that an interruption leaves the last one."""
        text = json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=2)
        (draft := path.with_suffix(".partial")).write_text(text + "\n")
        draft.replace(path)

    @property
    def baseline(self) -> str:
        return next(iter(self.backends))

    def ratio(self, row: Row, metric: Metric) -> float | None:
        """Speed as a multiple of the first backend's at that point, so above 1 is faster."""
        for base in self.rows:
            same = base["backend"] == self.baseline and point_of(base) == point_of(row)
            if same and row[metric.key] and base[metric.key]:
                ratio = row[metric.key] / base[metric.key]
                return 1 / ratio if metric.unit == "ms" else ratio
        return None

    def format_table(self) -> str:
        """The backends of a point are together. Failures follow."""
        titles = "".join(f"{f'{metric.title}, {metric.unit}':>22}" for metric in METRICS)
        header = f"{'In:out:at once':16}{'Backend':12}{titles}{'Sparse queries':>16}"
        points = [point_of(row) for row in self.rows]
        rows = sorted(self.rows, key=lambda row: points.index(point_of(row)))
        failures = [f"FAILED {error}" for error in self.errors]
        return "\n".join([header, *map(self._format_row, rows), *failures])

    def _format_row(self, row: Row) -> str:
        line = f"{point_of(row)!s:16}{row['backend']:12}"
        for metric in METRICS:
            value, ratio = row[metric.key], self.ratio(row, metric)
            line += f"{'-' if value is None else f'{value:.2f}':>14}"
            line += f"{'-' if ratio is None else f'{ratio:.2f}x':>8}"
        note = f"  ({row['preemptions']} preemptions)" if row["preemptions"] else ""
        return f"{line}{row['sparse_queries']:16}{note}"
