"""Plot speed against context: a row of panels for each load, and a column for each metric."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from nsa_backend._tools.output import PLAIN_PLOT, plain

from .points import format_count
from .report import METRICS, Metric, Report, Row

_STYLES = {
    "exact": ("nsa_rocm, exact", "#0072b2"),
    "decode": ("nsa_rocm, sparse decode", "#e69f00"),
    "all": ("nsa_rocm, sparse prefill and decode", "#009e73"),
    "lossless": ("nsa_rocm, lossless", "#d55e00"),
    "trained": ("nsa_rocm, sparse as trained", "#cc79a7"),
}
_BASELINE_COLOURS = "#666666", "#000000", "#aaaaaa", "#8c564b"


def _style(report: Report, backend: str) -> tuple[str, str]:
    baselines = [name for name in report.backends if name not in _STYLES]
    colours = dict(zip(baselines, cycle(_BASELINE_COLOURS)))
    return _STYLES.get(backend, (plain(backend), colours.get(backend, "#666666")))


def _ratio_text(report: Report, row: Row, metric: Metric) -> str:
    ratio = report.ratio(row, metric)
    return "" if ratio is None or row.backend == report.baseline else f"{ratio:.2f}x"


def _bars(axes: Any, report: Report, rows: Sequence[Row], metric: Metric) -> None:
    colours = [_style(report, row.backend)[1] for row in rows]
    bars = axes.bar(range(len(rows)), [row.figure(metric) for row in rows], 0.6, color=colours)
    axes.bar_label(bars, [_ratio_text(report, row, metric) for row in rows], padding=2)
    axes.set(xticks=[], xlabel=f"Context of {format_count(rows[0].input_tokens)} tokens")


def _lines(axes: Any, report: Report, rows: Sequence[Row], metric: Metric) -> None:
    """Draw a line and a speedup for each backend. Later lines are thinner, so none is hidden."""
    contexts, ends = sorted({row.input_tokens for row in rows}), []
    for index, backend in enumerate(report.backends):
        if line := [row for row in rows if row.backend == backend]:
            x, y = [row.input_tokens for row in line], [row.figure(metric) for row in line]
            size, colour = 1 - index / max(5, len(report.backends)), _style(report, backend)[1]
            axes.plot(x, y, "o-", color=colour, lw=3 * size, ms=8 * size)
            ends.append(line[-1])
    axes.set_xscale("log", base=2)
    axes.set_xticks(contexts, [format_count(context) for context in contexts])
    axes.minorticks_off()
    axes.set(xlabel="Context, tokens", xmargin=0.05)

    height, gap = 0.0, 0.08 * max(row.figure(metric) for row in rows)
    for row in sorted(ends, key=lambda row: row.figure(metric)):
        if text := _ratio_text(report, row, metric):
            height = max(row.figure(metric), height + gap)
            colour = _style(report, row.backend)[1]
            axes.text(row.input_tokens, height, f"  {text}", color=colour, va="center")


@rc_context(PLAIN_PLOT)
def draw(report: Report, path: Path) -> Figure:
    loads = defaultdict(list)
    for row in sorted(report.rows, key=lambda row: row.input_tokens):
        loads[row.load].append(row)

    figure = Figure((11, 0.9 + 2.9 * len(loads)), layout="constrained")
    bands = figure.subfigures(len(loads), squeeze=False)[:, 0]
    for band, (load, rows) in zip(bands, sorted(loads.items()), strict=True):
        title = "{} at once, {} out" + ", temperature {:g}" * bool(load[-1])
        band.suptitle(title.format(*load), x=0.01, ha="left", weight="bold")
        metrics = [metric for metric in METRICS if all(row.figure(metric) for row in rows)]
        panel = _lines if rows[0].input_tokens < rows[-1].input_tokens else _bars
        for column, metric in enumerate(metrics, 1):
            axes = band.add_subplot(1, len(metrics), column)
            panel(axes, report, rows, metric)
            better = "lower" if metric.unit == "ms" else "higher"
            axes.set_title(f"{metric.title}, {metric.unit} ({better} is better)", size=10)
            axes.set(ylim=(0, 1.2 * max(row.figure(metric) for row in rows)), axisbelow=True)
            axes.grid(axis="y", alpha=0.3)
            axes.spines[["top", "right"]].set_visible(False)

    styles = [_style(report, backend) for backend in report.backends]
    handles = [Patch(label=label, color=colour) for label, colour in styles]
    figure.legend(handles=handles, loc="outside lower center", ncols=5, frameon=False)
    subject = f"{Path(report.model).name} on {report.device}"
    figure.suptitle(plain(f"{subject}. Labels give speed as a multiple of {report.baseline}'s."))
    figure.savefig(path, dpi=130)
    return figure
