"""The results of one setting at one length, as they are written to JSON."""

from collections.abc import Sequence
from statistics import fmean
from typing import TypedDict

from nsa_backend._tools.engines.server import Counts

from .divergence import divergence
from .intervals import Estimate, paired_change, positive_mean, proportion
from .setting import Setting
from .trial import Answer, Trial


class Row(TypedDict):
    sparse: str
    backend: str | None  # the engine's own, in the baseline's row
    budget: int | None  # at this length
    prefill_budget: int | None  # likewise
    budget_share: float | None
    under_floor: bool  # whether the share of this length is less than the floor
    same_as: str | None  # the setting whose server did this one's work
    settings: dict[str, object]
    length: int
    sparse_queries: int
    eligible_queries: int
    counted_queries: int  # which the workers saw select, or kept exact on purpose
    counted_share: float | None  # of the eligible ones, in the phase where that is least
    sharing_queries: int  # which were exact after all, through a shared prefix
    read_share: float | None  # of the keys, by decode in the layers that select
    sparse_heads: int
    guarded_heads: int
    guarded_share: float | None
    questions: int
    correct: int
    exact_correct: int  # of the same questions
    accuracy: Estimate
    change: Estimate
    kl: Estimate | None  # until a passage has run
    kl_coverage: float | None
    answers: list[list[Answer]]  # by document
    kl_by_step: list[list[float]]  # by passage


def setting_of(row: Row) -> Setting:
    """The row's setting, without the user's other keys."""
    share = row["budget_share"]
    return Setting(
        row["sparse"], None if share else row["budget"], share=share, backend=row["backend"]
    )


def _counted_share(trials: Sequence[Trial]) -> float | None:
    """Judge the phases apart, so that a prompt's many queries cannot hide a fault in decode."""
    shares = [
        sum(phase.counts.eligible_queries for phase in alike) / eligible
        for alike in zip(*(trial.phases for trial in trials), strict=True)
        if (eligible := sum(phase.eligible for phase in alike))
    ]
    return min(shares, default=None)


def make_row(
    setting: Setting,
    length: int,
    trials: Sequence[Trial],
    exact: Sequence[Trial],
    served: Setting | None = None,
) -> Row:
    """Sum up the trials so far, each paired with exact attention's trial of that document.

    `served` is the setting of the server that ran them, which may be another with the same budgets.
    """
    pairs = list(zip(exact, trials, strict=False))
    marks = [
        [(a["correct"], b["correct"]) for a, b in zip(base.answers, trial.answers, strict=True)]
        for base, trial in pairs
        if trial.answers
    ]
    steps = [
        [divergence(*pair) for pair in zip(base.predictions, trial.predictions, strict=True)]
        for base, trial in pairs
        if trial.predictions and trial is not base
    ]
    kl = [[step.kl for step in passage] for passage in steps]
    coverages = [step.coverage for passage in steps for step in passage]
    phases = [phase for trial in trials for phase in trial.phases]
    counts = Counts.total(phase.counts for phase in phases)
    budget, prefill_budget = setting.budgets_at(length)
    return Row(
        sparse=setting.mode,
        backend=setting.backend,
        budget=budget,
        prefill_budget=prefill_budget,
        budget_share=setting.share,
        under_floor=setting.is_under_floor(length),
        same_as=None if served in (None, setting) else str(served),
        settings=setting.server_settings,
        length=length,
        sparse_queries=counts.sparse_queries,
        eligible_queries=sum(phase.eligible for phase in phases),
        counted_queries=counts.eligible_queries,
        counted_share=_counted_share(trials),
        sharing_queries=counts.sharing_queries,
        read_share=counts.read_share,
        sparse_heads=counts.sparse_heads,
        guarded_heads=counts.guarded_heads,
        guarded_share=counts.guarded_share,
        questions=sum(map(len, marks)),
        correct=sum(ours for document in marks for _, ours in document),
        exact_correct=sum(base for document in marks for base, _ in document),
        accuracy=proportion([[ours for _, ours in document] for document in marks]),
        change=paired_change([[ours - base for base, ours in document] for document in marks]),
        kl=positive_mean(kl) if kl else None,
        kl_coverage=fmean(coverages) if coverages else None,
        answers=[trial.answers for trial in trials if trial.answers],
        kl_by_step=kl,
    )
