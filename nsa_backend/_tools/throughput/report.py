"""The results of `throughput`, as JSON and as a table. docs/formats.md describes the keys."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import msgspec

from nsa_backend._core.files import read_json
from nsa_backend._tools.engines.server import Counts
from nsa_backend._tools.limits import MAX_BACKENDS, MAX_POINTS, check_limit
from nsa_backend._tools.output import format_table, note, plain
from nsa_backend._tools.runs import FORMAT_VERSION, write_report

from .points import Point, check_points

_Figure = Annotated[float, msgspec.Meta(ge=0, le=1e15)]  # which leaves out NaN
_Count = Annotated[int, msgspec.Meta(ge=0, le=10**18)]


class Metric(NamedTuple):
    key: str
    title: str
    unit: str


METRICS = (
    Metric("first_token_ms", "First token", "ms"),
    Metric("between_tokens_ms", "Between tokens", "ms"),
    Metric("output_tokens_per_second", "Output", "tokens/s"),
)
_DECODING = Metric("decode_tokens_per_second", "Decoding", "tokens/s")


@dataclass(frozen=True)
class Row(Point):
    """One backend's figures at one point."""

    backend: str
    sparse_queries: int
    preemptions: int
    first_token_ms: _Figure | None = None
    between_tokens_ms: _Figure | None = None
    output_tokens_per_second: _Figure | None = None
    decode_tokens_per_second: _Figure | None = None
    guarded_share: _Figure | None = None
    read_share: _Figure | None = None
    drafted_tokens: _Count = 0
    accepted_tokens: _Count = 0

    @classmethod
    def of(cls, backend: str, point: Point, counts: Counts, **figures: Any) -> Self:
        """Make a row, which takes from `counts` each field that it has under the same name."""
        counted = {f.name: getattr(counts, f.name) for f in fields(cls) if hasattr(counts, f.name)}
        return cls(backend=backend, **vars(point), **counted, **figures)

    @property
    def point(self) -> Point:
        return Point(**{key.name: getattr(self, key.name) for key in fields(Point)})

    def figure(self, metric: Metric) -> Any:
        return getattr(self, metric.key)


@dataclass
class Report:
    model: str
    arguments: list[str]
    backends: dict[str, Any]
    device: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    text: str | None = None
    complete: bool = True
    env: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            saved = msgspec.convert(read_json(path), dict)
            if (found := saved.get("format_version")) != FORMAT_VERSION:
                raise ValueError(f"its format_version is {found}, not {FORMAT_VERSION}")
            report = msgspec.convert(saved, cls)
            check_limit("the number of backends", len(report.backends), MAX_BACKENDS)
            check_limit("the number of rows", len(report.rows), MAX_BACKENDS * MAX_POINTS)
            check_points({row.point for row in report.rows})
            if not (report.rows and report.backends):
                raise ValueError("it has no results")
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise ValueError(f"cannot use the throughput report {path}: {error}") from None
        return report

    def write(self, path: Path) -> None:
        write_report(path, vars(self))

    def fail(self, what: str, error: Exception) -> None:
        note(f"FAILED {what}: {error}")
        self.errors.append(f"{what}: {error}")

    @property
    def baseline(self) -> str:
        """The backend that ratios are to: the first one that has any figures."""
        measured = {row.backend for row in self.rows}
        return min(self.backends, key=lambda backend: backend not in measured)

    def ratio(self, row: Row, metric: Metric) -> float | None:
        """A row's speed as a multiple of the baseline's at that point, so above 1 is faster."""
        baseline, point = self.baseline, row.point
        bases = (each for each in self.rows if each.backend == baseline and each.point == point)
        ours, theirs = row.figure(metric), next((base.figure(metric) for base in bases), None)
        if not (ours and theirs):
            return None
        return theirs / ours if metric.unit == "ms" else ours / theirs

    def format_table(self) -> str:
        """Lay out the rows with the backends of each point together, and then the failures."""
        metrics = [
            each for each in (*METRICS, _DECODING) if any(row.figure(each) for row in self.rows)
        ]
        titles = [f"{metric.title}, {metric.unit}" for metric in metrics]
        table: list[list[Any]] = [["In:out:at once", "Backend", *titles, "Sparse queries"]]
        points = [row.point for row in self.rows]
        for row in sorted(self.rows, key=lambda row: points.index(row.point)):
            figures = (self._cell(row, metric) for metric in metrics)
            table.append([row.point, row.backend, *figures, row.sparse_queries, self._remarks(row)])
        lines = [" ".join(["FAILED", *error.split()]) for error in self.errors]
        if self.baseline != (first := next(iter(self.backends))):
            lines.append(f"Ratios are to {self.baseline}, since {first} has no figures.")
        lines += (f"Every server had {name}={value}." for name, value in self.env.items())
        if not self.complete:
            lines.append("INTERRUPTED: the sweep did not reach its end")
        return "\n".join([format_table(table, "<<>" + ">" * len(metrics)), *map(plain, lines)])

    def _cell(self, row: Row, metric: Metric) -> str:
        value, ratio = row.figure(metric), self.ratio(row, metric)
        speedup = "-" if ratio is None else f"{ratio:.2f}x"
        return f"{'-' if value is None else f'{value:.2f}'}{speedup:>8}"

    def _remarks(self, row: Row) -> str:
        remarks = [f"({row.preemptions} preemptions)"] if row.preemptions else []
        if row.read_share:
            remarks.append(f"(decode read {row.read_share:.1%} of the keys)")
        if row.drafted_tokens and self.text:
            accepted = row.accepted_tokens / row.drafted_tokens
            remarks.append(f"({accepted:.0%} of the drafts were accepted)")
        elif row.drafted_tokens:
            remarks.append("(drafts on random prompts say nothing of real ones: give --text)")
        return " ".join(remarks)
