"""The rows of an evaluation on documents, as tables and advice."""

import json
from collections.abc import Iterator, Sequence

from nsa_backend._methods.sketch import DEFAULT_BUDGET
from nsa_backend._serving import SETTINGS_VARIABLE
from nsa_backend._tools.output import format_table

from .rows import Row
from .setting import format_share
from .similar_lines import SIMILAR_LINES
from .tasks import TASKS
from .verdict import RULE, Advice, judge, recommend


def _scores(row: Row) -> list[object]:
    budgets = ", ".join(str(size) for size in (row.budget, row.prefill_budget) if size)
    cells: list[object] = [row.setting, row.length, budgets or "-", f"{row.accuracy:.1%}"]
    if row.budget or row.backend:
        cells += [f"{row.change:+.1%}", f"{row.kl:.4f}" if row.kl else "-"]
    if row.budget:
        shares = row.read_share, row.prefill_read_share if row.prefill_budget else None
        read = ("-" if share is None else f"{share:.1%}" for share in shares)
        cells += [f"{row.counted_queries} of {row.eligible_queries}", *read, judge(row)]
    return cells


def _counts(row: Row, tasks: Sequence[str]) -> list[object]:
    answers = [answer for document in row.answers for answer in document]
    groups = [answers, *([a for a in answers if a.task == task] for task in tasks)]
    groups += [[a for a in answers if int(3 * a.depth) == third] for third in range(3)]
    counts = [f"{sum(answer.correct for answer in group)}/{len(group)}" for group in groups]
    kept = f"{row.correct / row.exact_correct:.1%}" if row.exact_correct else "-"
    return [row.setting, row.length, kept, *counts]


def _budget_advice(rows: Sequence[Row], budget: int | None) -> str:
    if budget is None:
        return "no budget is shown to hold"
    ran = next(row.settings for row in rows if row.budget == budget)
    if ran["sparse"] == "all" and budget == DEFAULT_BUDGET and "prefill_budget" not in ran:
        return "use the default budgets"
    sizes = [f"a {key} of {ran[key]}" for key in ("budget", "prefill_budget") if key in ran]
    return f"use {' and '.join(sizes)}"


def _share_advice(rows: Sequence[Row], advice: Advice) -> str:
    fixed = rows[0].settings.get("prefill_budget")
    prefill = f" with a prefill_budget of {fixed}" if fixed else ""
    if advice.floor_holds:
        floor, longest = min(row.budget or 0 for row in rows), max(row.length for row in rows)
        return (
            f"the floor of {floor} tokens holds{prefill}, so no share is needed up to a length "
            f"of {longest}. To choose a share, give longer --lengths"
        )
    if advice.share is None:
        return "no share is shown to hold"
    named, decimal = format_share(advice.share), str(advice.share)
    return f"use a budget_share of {decimal}{f' ({named})' * (named != decimal)}{prefill}"


def _tested(rows: Sequence[Row]) -> str:
    """A line that gives the settings and lengths of these rows, or nothing if there are none."""
    if not rows:
        return ""
    lengths = ", ".join(str(length) for length in sorted({row.length for row in rows}))
    return f"\n  Tested at {lengths} tokens: {SETTINGS_VARIABLE}='{json.dumps(rows[0].settings)}'"


def _advice(rows: Sequence[Row]) -> Iterator[str]:
    for mode, advice in recommend(rows).items():
        ours = [row for row in rows if row.sparse == mode]
        if fixed := [row for row in ours if not row.budget_share]:
            tested = _tested([row for row in fixed if row.budget == advice.budget])
            yield f'For "{mode}", {_budget_advice(fixed, advice.budget)}.{tested}'
        if shares := [row for row in ours if row.budget_share]:
            tested = _tested([row for row in shares if row.budget_share == advice.share])
            yield f'For "{mode}", {_share_advice(shares, advice)}.{tested}'


def format_results(rows: Sequence[Row]) -> str:
    """Lay out the counts of correct answers, the scores with their verdicts, and the advice."""
    ran = sorted((row for row in rows if not row.same_as), key=lambda row: row.length)
    tasks = [SIMILAR_LINES] if ran[0].answers[0][0].task == SIMILAR_LINES else TASKS
    counts = ["of exact", "correct", *tasks, "first third", "middle", "last third"]
    scores = ["budget", "accuracy", "change", "KL", "queries counted"]
    scores += ["read", "in prefill", "verdict"]
    twins = dict.fromkeys(
        f"{row.setting} has the budgets of {row.same_as} at these lengths, and its results."
        for row in rows
        if row.same_as
    )
    legend = (
        'Intervals are 95%, and a change is paired with exact. "read" is the share of the keys '
        'that decode attended to, and "in prefill" is the same for prompt tokens.'
    )
    return "\n\n".join(
        [
            format_table([["setting", "length", *counts], *(_counts(row, tasks) for row in ran)]),
            format_table([["setting", "length", *scores], *map(_scores, ran)]),
            "\n".join([legend, *twins, RULE, *_advice(rows)]),
        ]
    )
