"""Whether a setting holds, and which one to recommend."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

from .rows import Row

MAX_LOSS = 0.05  # as a share of the answers that exact gets right
MAX_KL = 0.01
MIN_DOCUMENTS, MIN_EXACT_CORRECT = 5, 40
MIN_SELECTED = 0.99  # of the eligible queries; a request that is preempted is recomputed
RULE = (
    f"A setting holds if it answers {1 - MAX_LOSS:.0%} as many as exact with KL at most {MAX_KL}, "
    "and the intervals rule out twice that loss and twice that KL."
)

_Size = TypeVar("_Size", int, float)


@dataclass(frozen=True)
class Verdict:
    outcome: Literal["holds", "fails", "unclear"]
    reason: str = ""

    def __str__(self) -> str:
        return f"{self.outcome}: {self.reason}" if self.reason else self.outcome


def judge(row: Row) -> Verdict:
    kl, exact = row.kl, row.exact_correct
    if row.sharing_queries > (1 - MIN_SELECTED) * row.eligible_queries:
        return Verdict("unclear", "requests shared a prefix, and so were exact")
    if (row.counted_share or 0) < MIN_SELECTED:
        return Verdict("unclear", "selection did not run on every eligible query")
    if not row.sparse_heads:
        return Verdict("unclear", "nothing selected")
    if kl is None or kl.high is None or len(row.kl_by_step) < MIN_DOCUMENTS:
        return Verdict("unclear", f"needs {MIN_DOCUMENTS} documents")
    if kl.value > MAX_KL:
        return Verdict("fails", f"KL is over {MAX_KL}")
    if exact < MIN_EXACT_CORRECT:
        return Verdict("unclear", f"needs {MIN_EXACT_CORRECT} questions that exact answers")
    if (exact - row.correct) / exact > MAX_LOSS:
        return Verdict("fails", f"loses over {MAX_LOSS:.0%} of the answers")
    if -row.change.low * row.questions > 2 * MAX_LOSS * exact or kl.high > 2 * MAX_KL:
        return Verdict("unclear", "the intervals are too wide; add documents")
    if row.text_repeats:
        return Verdict("unclear", "the built-in prose repeats at this length; give --text")
    return Verdict("holds", "" if _tried_whole_mode(row) else "but only decode selected")


def _tried_whole_mode(row: Row) -> bool:
    """Under "all", prompts that are too short to select say nothing of sparse prefill."""
    return row.sparse != "all" or (row.prefill_read_share or 1) < 1


class Advice(NamedTuple):
    """What the rows show of one mode."""

    budget: int | None  # the fixed budget to use
    share: float | None  # the share to use
    floor_holds: bool  # whether the floor was enough at every length, so the default needs no share


def _smallest(judged: Iterable[tuple[_Size, Row]]) -> _Size | None:
    """The smallest size that was tried whole and holds at every length, if no larger one fails."""
    outcomes: dict[_Size, set[str]] = {}
    tried = set()
    for size, row in judged:
        outcomes.setdefault(size, set()).add(judge(row).outcome)
        if _tried_whole_mode(row):
            tried.add(size)
    failed = max((size for size in outcomes if "fails" in outcomes[size]), default=0)
    return min((s for s in tried if s > failed and outcomes[s] == {"holds"}), default=None)


def _advise(rows: Sequence[Row]) -> Advice:
    budget = _smallest((row.budget or 0, row) for row in rows if not row.budget_share)
    share = _smallest((row.budget_share, row) for row in rows if row.budget_share)
    floored = (row.under_floor for row in rows if row.budget_share == share)
    return Advice(budget, share, floor_holds=share is not None and all(floored))


def recommend(rows: Sequence[Row]) -> dict[str, Advice]:
    """The advice for each sparse mode."""
    modes = dict.fromkeys(row.sparse for row in rows if row.budget)
    return {mode: _advise([row for row in rows if row.sparse == mode]) for mode in modes}
