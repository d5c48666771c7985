"""The results as a picture: accuracy and KL against budget."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from nsa_backend._tools.output import PLAIN_PLOT, plain

from .intervals import Estimate
from .rows import Row
from .setting import format_share
from .verdict import MAX_KL

_COLORS = {"decode": "tab:blue", "all": "tab:orange"}
_LABELS = {"decode": "sparse decode", "all": "sparse prefill and decode"}
_SHIFTS = {"decode": 0.985, "all": 1.015}  # so that the modes' bars do not hide each other


def _curve(
    axes: Any, mode: str, shares: bool, points: Sequence[tuple[int, Estimate]], scale: int = 1
) -> None:
    budgets, style = [budget * _SHIFTS[mode] for budget, _ in points], {"color": _COLORS[mode]}
    values = [scale * estimate.value for _, estimate in points]
    line, kind = ("s--", "by share") if shares else ("o-", "fixed budget")
    axes.plot(budgets, values, line, label=f"{_LABELS[mode]}, {kind}", **style)
    for budget, (_, estimate) in zip(budgets, points, strict=True):
        if estimate.high is not None:
            axes.vlines(budget, scale * estimate.low, scale * estimate.high, **style)


def _tick(budget: int, rows: Sequence[Row]) -> str:
    """Label a budget with the shares that come to it."""
    shares = {row.budget_share for row in rows if row.budget == budget}
    return f"{budget}\n{', '.join(map(format_share, sorted(filter(None, shares))))}".strip()


def _panels(accuracy: Any, kl: Any, rows: Sequence[Row]) -> None:
    """Draw the two panels for the rows of one length."""
    exact = next(row.accuracy for row in rows if row.budget is None)
    accuracy.axhline(100 * exact.value, color="black", linewidth=1, label="exact")
    accuracy.axhspan(100 * exact.low, 100 * (exact.high or 1), color="black", alpha=0.07)
    kl.axhline(MAX_KL, color="black", linewidth=1, linestyle=":", label=f"limit of {MAX_KL}")
    for row in rows:
        if row.backend and row.kl:
            kl.axhline(row.kl.value, color="gray", linewidth=1, label=plain(row.backend))
    for mode, shares in itertools.product(_COLORS, (False, True)):
        alike = (row for row in rows if (row.sparse, bool(row.budget_share)) == (mode, shares))
        if ours := sorted(((row.budget or 0, row) for row in alike), key=lambda each: each[0]):
            _curve(accuracy, mode, shares, [(size, row.accuracy) for size, row in ours], 100)
            _curve(kl, mode, shares, [(size, row.kl) for size, row in ours if row.kl])
    length, questions = rows[0].length, rows[0].questions
    accuracy.set(title=f"{questions} questions at {length:,} tokens", ylim=(-2, 102))
    accuracy.set_ylabel("Answered correctly (%)")
    kl.set(title=f"Divergence at {length:,} tokens", ylabel="KL from exact (nats a token)", ylim=0)
    budgets = sorted({row.budget for row in rows if row.budget})
    for axes in accuracy, kl:
        axes.set_xscale("log")
        axes.set(xlabel="Budget", xlim=(budgets[0] / 1.25, budgets[-1] * 1.25))
        axes.set_xticks(budgets, [_tick(budget, rows) for budget in budgets])
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)


@rc_context(PLAIN_PLOT)
def draw(rows: Sequence[Row], model: str, file: Path) -> None:
    """Save a plot with an accuracy panel and a KL panel for each length."""
    lengths = sorted({row.length for row in rows})
    figure = Figure(figsize=(10, 0.4 + 3.6 * len(lengths)), layout="constrained")
    figure.suptitle(f"{plain(model)}, with 95% intervals")
    grid = figure.subplots(len(lengths), 2, squeeze=False)
    for length, (accuracy, kl) in zip(lengths, grid, strict=True):
        _panels(accuracy, kl, [row for row in rows if row.length == length])
    figure.savefig(file, dpi=130)
