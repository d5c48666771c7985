"""The results of a sweep, as JSON and as a table."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import msgspec

from nsa_backend._core.files import read_json
from nsa_backend._tools.limits import MAX_BACKENDS, MAX_POINTS, check_limit
from nsa_backend._tools.output import format_table, plain, write_json

from .points import Point, check_points

FORMAT_VERSION = 1
Row = Mapping[str, Any]  # one backend at one point, with the fields of `_RowSchema`
_Figure = Annotated[float, msgspec.Meta(ge=0, le=1e15)]  # which leaves out NaN
_Count = Annotated[int, msgspec.Meta(ge=0, le=10**18)]
_FAILURE = re.compile(r"(?P<backend>\S+?)(?: at (?P<point>\S+))?: (?P<reason>.*)", re.DOTALL)


@dataclass(frozen=True)
class _RowSchema(Point):
    backend: str
    first_token_ms: _Figure | None  # the median time to first token (TTFT)
    between_tokens_ms: (
        _Figure | None
    )  # the median inter-token latency (ITL), if there are two tokens
    output_tokens_per_second: _Figure | None
    sparse_queries: int
    preemptions: int
    # A saved report may lack the rest.
    guarded_share: _Figure | None = None  # of the KV heads
    read_share: _Figure | None = None  # of the keys, by decode in the layers that select
    decode_tokens_per_second: _Figure | None = None  # while no request is in its prompt
    drafted_tokens: _Count = 0
    accepted_tokens: _Count = 0


class _Version(msgspec.Struct):
    format_version: Any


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


def selection_remarks(read: float | None, guarded: float | None) -> list[str]:
    """Say what decode read and what the guard kept exact. Both depend on the data."""
    remarks = [f"(decode read {read:.1%} of the keys)"] if read else []
    return remarks + ([f"(the guard kept {guarded:.1%} of the KV heads exact)"] if guarded else [])


def point_of(row: Row) -> Point:
    return Point(**{key.name: row[key.name] for key in fields(Point) if key.name in row})


def failure_cell(reason: object) -> str:
    return " ".join(["FAILED:", *str(reason).split()])


def _failure_cells(error: str) -> list[str]:
    """The row for one of a report's `errors`."""
    if match := _FAILURE.fullmatch(error):
        return [match["point"] or "all", match["backend"], failure_cell(match["reason"])]
    return ["-", "-", failure_cell(error)]


@dataclass
class Report:
    """A sweep's results. Its fields are the keys of the JSON file."""

    model: str
    arguments: list[str]
    backends: dict[str, Any]
    device: str
    versions: dict[str, str]
    rows: list[Row]
    errors: list[str]
    text: str | None = None  # the file that the prompts came from
    complete: bool = True  # whether the sweep reached its end
    env: dict[str, str] = field(default_factory=dict)  # of every server, for the baselines' sake

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            saved = read_json(path)
            if (found := msgspec.convert(saved, _Version).format_version) != FORMAT_VERSION:
                raise ValueError(f"its format_version is {found}, not {FORMAT_VERSION}")
            report = msgspec.convert(saved, cls)
            check_limit("the number of backends", len(report.backends), MAX_BACKENDS)
            check_limit("the number of rows", len(report.rows), MAX_BACKENDS * MAX_POINTS)
            msgspec.convert(report.rows, list[_RowSchema])
            check_points({point_of(row) for row in report.rows})
            if not (report.rows and report.backends):
                raise ValueError("it has no results")
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            problem = re.sub(r"Object missing required field `(\w+)`", r"it lacks '\1'", str(error))
            raise ValueError(f"cannot use the throughput report {path}: {problem}") from None
        return report

    def write(self, path: Path) -> None:
        write_json(path, {"format_version": FORMAT_VERSION, **asdict(self)})

    @property
    def baseline(self) -> str:
        """The backend that ratios are to: the first one that has any figures."""
        measured = {row["backend"] for row in self.rows}
        return min(self.backends, key=lambda backend: backend not in measured)

    @property
    def _columns(self) -> tuple[Metric, ...]:
        return (
            (*METRICS, _DECODING) if any(row.get(_DECODING.key) for row in self.rows) else METRICS
        )

    def ratio(self, row: Row, metric: Metric) -> float | None:
        """A row's speed as a multiple of the baseline's at that point, so above 1 is faster."""
        baseline, point = self.baseline, point_of(row)
        for base in self.rows:
            same = base["backend"] == baseline and point_of(base) == point
            if same and row.get(metric.key) and base.get(metric.key):
                ratio = row[metric.key] / base[metric.key]
                return 1 / ratio if metric.unit == "ms" else ratio
        return None

    def format_table(self) -> str:
        """Lay out the rows with the backends of each point together, and then those that failed."""
        titles = [f"{metric.title}, {metric.unit}" for metric in self._columns]
        header = ["In:out:at once", "Backend", *titles, "Sparse queries", ""]
        points = [point_of(row) for row in self.rows]
        rows = sorted(self.rows, key=lambda row: points.index(point_of(row)))
        columns = ["<14", f"<{max(12, *map(len, self.backends))}", *[">20"] * len(titles), ">"]
        lines = [format_table([header, *map(self._cells, rows)], columns)]
        lines += (format_table([_failure_cells(error)], columns[:2]) for error in self.errors)
        if self.baseline != (first := next(iter(self.backends))):
            lines.append(plain(f"Ratios are to {self.baseline}, since {first} has no figures."))
        if self.env:
            variables = " ".join(f"{name}={value}" for name, value in self.env.items())
            lines.append(plain(f"Every server had {variables}."))
        if not self.complete:
            lines.append("INTERRUPTED: the sweep did not reach its end")
        return "\n".join(lines)

    def _cells(self, row: Row) -> list[object]:
        cells = [point_of(row), row["backend"]]
        for metric in self._columns:
            value, ratio = row.get(metric.key), self.ratio(row, metric)
            speedup = "-" if ratio is None else f"{ratio:.2f}x"
            cells.append(f"{'-' if value is None else f'{value:.2f}'}{speedup:>8}")
        remarks = [f"({row['preemptions']} preemptions)"] if row["preemptions"] else []
        remarks += selection_remarks(row.get("read_share"), row.get("guarded_share"))
        if (drafted := row.get("drafted_tokens")) and self.text:
            accepted = row.get("accepted_tokens", 0)
            remarks.append(f"({accepted / drafted:.0%} of the drafts were accepted)")
        elif drafted:
            remarks.append("(drafts on random prompts say nothing of real ones: give --text)")
        return [*cells, row["sparse_queries"], " ".join(remarks)]
