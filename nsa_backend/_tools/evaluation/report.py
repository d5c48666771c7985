"""The results of an evaluation, as JSON and as tables."""

import argparse
import hashlib
import json
import os
import platform
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path

from nsa_backend._serving import SETTINGS_VARIABLE
from nsa_backend._tools.output import format_table, write_json

from .intervals import Estimate
from .plan import Plan
from .rows import Row, make_row, setting_of
from .setting import Setting, format_share
from .similar_lines import SIMILAR_LINES
from .tasks import TASKS
from .trial import Trial
from .verdict import RULE, Advice, judge, recommend

FORMAT_VERSION = 1
_OPTIONS = ("model", "seed", "documents", "tasks", "depths", "steps")
_SECRET_FLAGS = ("--hf-token", "--api-key", "--admin-api-key", "--ssl-keyfile-password")
_REDACTED = "<redacted>"
_ADVICE_KEYS = ("recommended", "recommended_share", "floor_holds")  # for the fields of `Advice`


def _redacted(arguments: Sequence[str]) -> Iterator[str]:
    """Hide the values of secret flags. A flag may be abbreviated, or have several values."""
    secret = False
    for argument in arguments:
        if argument.startswith("--"):
            flag, equals, _ = argument.partition("=")
            secret = any(name.startswith(flag.replace("_", "-")) for name in _SECRET_FLAGS)
            yield f"{flag}={_REDACTED}" if secret and equals else argument
        else:
            secret = secret and not argument.startswith("-")
            yield _REDACTED if secret else argument


def check_folder(folder: Path) -> None:
    if (folder / Report.NAME).exists():
        raise ValueError(f"{folder} already has results: move them, or give another --output")
    existing = next(path for path in [folder, *folder.absolute().parents] if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise ValueError(f"cannot write to {folder}")


class Report:
    """The JSON file, which is whole and current after every document."""

    NAME = "results.json"

    def __init__(self, options: argparse.Namespace, plan: Plan) -> None:
        self.file: Path = options.output / self.NAME
        self._rows: dict[tuple[Setting, int], Row] = {}
        self._runs = plan.runs
        versions = {name: version(name) for name in ("nsa-rocm", plan.engine, "torch")}
        text = plan.text and {
            "file": str(options.text),
            "encoding": plan.text.encoding,
            "sha256": hashlib.sha256(plan.text.content.encode()).hexdigest(),
        }
        self._head = {
            "format_version": FORMAT_VERSION,
            "versions": versions | {"python": platform.python_version()},
            **{name: getattr(options, name) for name in _OPTIONS},
            "engine_arguments": list(_redacted(options.engine_arguments)),
            "text": text,
        }

    @property
    def rows(self) -> list[Row]:
        return list(self._rows.values())

    def update(
        self, served: Setting, length: int, trials: Sequence[Trial], exact: Sequence[Trial]
    ) -> Row:
        """Record a server's trials so far, for each setting that it stands for. Return its row."""
        for setting in self._runs[served]:
            self._rows[setting, length] = make_row(setting, length, trials, exact, served)
        self._write(advice=None)
        return self._rows[served, length]

    def finish(self) -> None:
        self._write(recommend(self.rows))

    def record(self, key: str, results: object, complete: bool) -> None:
        """Record the results of a run that has no rows and needs no advice."""
        self._head[key] = results
        self._write({} if complete else None)

    def _write(self, advice: dict[str, Advice] | None) -> None:
        rows = [
            {"verdict": judge(row)._asdict() if row["budget"] else None, **row} for row in self.rows
        ]
        advised = {
            key: None if advice is None else {mode: each[field] for mode, each in advice.items()}
            for field, key in enumerate(_ADVICE_KEYS)
        }
        tail = {"complete": advice is not None, **advised, "rows": rows}
        write_json(self.file, self._head | tail, indent=1, allow_nan=False)


def _estimate(estimate: Estimate | None, form: str, scale: int = 1) -> str:
    if estimate is None:
        return "-"
    numbers = estimate["value"], estimate["low"], estimate["high"]
    return "{} [{}, {}]".format(*("inf" if x is None else format(scale * x, form) for x in numbers))


def _name(row: Row) -> list[str]:
    return [str(setting_of(row)), str(row["length"])]


def _scores(row: Row) -> list[str]:
    budgets = ", ".join(str(size) for size in (row["budget"], row["prefill_budget"]) if size)
    cells = [*_name(row), budgets or "-", _estimate(row["accuracy"], ".1f", 100)]
    if not (row["budget"] or row["backend"]):
        return [*cells, "-", "-", "-", "-", "-", "-"]
    cells += [_estimate(row["change"], "+.1f", 100), _estimate(row["kl"], ".4f")]
    if row["backend"]:
        return [*cells, "-", "-", "-", "-"]
    shares = row["read_share"], row["guarded_share"] if row["prefill_budget"] else None
    read, guarded = ("-" if share is None else f"{share:.1%}" for share in shares)
    counted = f"{row['counted_queries']} of {row['eligible_queries']}"
    return [*cells, counted, read, guarded, str(judge(row))]


def _counts(row: Row, tasks: Sequence[str]) -> list[str]:
    answers = [answer for document in row["answers"] for answer in document]
    groups = [answers, *([a for a in answers if a["task"] == task] for task in tasks)]
    groups += [[a for a in answers if int(3 * a["depth"]) == third] for third in range(3)]
    counts = [f"{sum(answer['correct'] for answer in group)}/{len(group)}" for group in groups]
    kept = f"{row['correct'] / row['exact_correct']:.1%}" if row["exact_correct"] else "-"
    return [*_name(row), kept, *counts]


def _budget_advice(rows: Sequence[Row], budget: int | None) -> str:
    if budget is None:
        return "no budget is shown to hold"
    ran = next(row["settings"] for row in rows if row["budget"] == budget)
    sizes = [f"a {key} of {ran[key]}" for key in ("budget", "prefill_budget") if key in ran]
    return f"use {' and '.join(sizes)}"


def _share_advice(rows: Sequence[Row], advice: Advice) -> str:
    fixed = rows[0]["settings"].get("prefill_budget")
    prefill = f" with a prefill_budget of {fixed}" if fixed else ""
    if advice.floor_holds:
        floor, longest = min(row["budget"] or 0 for row in rows), max(row["length"] for row in rows)
        return (
            f"the floor of {floor} tokens holds{prefill}, so no share is needed up to a length "
            f"of {longest}. To choose a share, give longer --lengths"
        )
    if advice.share is None:
        return "no share is shown to hold"
    named, decimal = format_share(advice.share), str(advice.share)
    return f"use a budget_share of {decimal}{f' ({named})' * (named != decimal)}{prefill}"


def _tested(rows: Sequence[Row]) -> str:
    """The settings that these rows ran with, and their lengths. There may be no rows."""
    if not rows:
        return ""
    lengths = ", ".join(str(length) for length in sorted({row["length"] for row in rows}))
    return (
        f"\n  Tested at {lengths} tokens: {SETTINGS_VARIABLE}='{json.dumps(rows[0]['settings'])}'"
    )


def _advice(rows: Sequence[Row]) -> Iterator[str]:
    for mode, advice in recommend(rows).items():
        ours = [row for row in rows if row["sparse"] == mode]
        if fixed := [row for row in ours if not row["budget_share"]]:
            tested = _tested([row for row in fixed if row["budget"] == advice.budget])
            yield f'For "{mode}", {_budget_advice(fixed, advice.budget)}.{tested}'
        if shares := [row for row in ours if row["budget_share"]]:
            tested = _tested([row for row in shares if row["budget_share"] == advice.share])
            yield f'For "{mode}", {_share_advice(shares, advice)}.{tested}'


def format_results(rows: Sequence[Row]) -> str:
    """Lay out the counts of correct answers, the scores with their verdicts, and the advice."""
    ran = sorted((row for row in rows if not row["same_as"]), key=lambda row: row["length"])
    tasks = [SIMILAR_LINES] if ran[0]["answers"][0][0]["task"] == SIMILAR_LINES else TASKS
    counts = ["of exact", "correct", *tasks, "first third", "middle", "last third"]
    scores = ["budget", "accuracy %", "change", "KL", "queries counted"]
    scores += ["read", "guarded", "verdict"]
    twins = dict.fromkeys(
        f"{setting_of(row)} has the budgets of {row['same_as']} at these lengths, and its results."
        for row in rows
        if row["same_as"]
    )
    legend = (
        'Intervals are 95%, and a change is paired with exact. "read" is the share of the keys '
        'that decode attended to, and "guarded" that of the KV heads which prefill kept exact.'
    )
    return "\n\n".join(
        [
            format_table([["setting", "length", *counts], *(_counts(row, tasks) for row in ran)]),
            format_table([["setting", "length", *scores], *map(_scores, ran)]),
            "\n".join([legend, *twins, RULE, *_advice(rows)]),
        ]
    )
