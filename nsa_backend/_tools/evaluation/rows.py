"""Sum up what one setting made of the documents of one length."""

from collections.abc import Sequence
from statistics import fmean

from nsa_backend._tools.engines.server import Counts

from .divergence import divergence
from .intervals import paired_change, positive_mean, proportion
from .setting import Setting
from .trial import Trial


class Row:
    """The trials so far, each paired with exact attention's trial of the same document.

    The attributes are the keys of a row of results.json, which docs/formats.md describes. `served`
    is the setting of the server that ran the trials, which may be another with the same budgets.
    """

    def __init__(
        self,
        setting: Setting,
        length: int,
        trials: Sequence[Trial],
        exact: Sequence[Trial],
        served: Setting | None = None,
        text_repeats: bool = False,
    ) -> None:
        self.setting, self.length = str(setting), length
        self.sparse, self.backend = setting.mode, setting.backend
        self.settings = setting.server_settings
        self.budget, self.prefill_budget = setting.budgets_at(length)
        self.budget_share, self.under_floor = setting.share, setting.is_under_floor(length)
        self.same_as = None if served in (None, setting) else str(served)

        phases = [phase for trial in trials for phase in trial.phases]
        counts = Counts.total(phase.counts for phase in phases)
        self.eligible_queries = sum(phase.eligible for phase in phases)
        self.counted_queries, self.counted_share = counts.eligible_queries, _counted_share(trials)
        self.sparse_queries, self.sharing_queries = counts.sparse_queries, counts.sharing_queries
        self.sparse_heads, self.guarded_heads = counts.sparse_heads, 0
        self.read_share, self.guarded_share = counts.read_share, counts.guarded_share
        self.prefill_read_share = counts.prefill_read_share

        pairs = list(zip(exact, trials, strict=False))
        marks = [
            [(a.correct, b.correct) for a, b in zip(base.answers, trial.answers, strict=True)]
            for base, trial in pairs
            if trial.answers
        ]
        self.answers = [trial.answers for trial in trials if trial.answers]
        self.questions = sum(map(len, marks))
        self.correct = sum(ours for document in marks for _, ours in document)
        self.exact_correct = sum(base for document in marks for base, _ in document)
        self.accuracy = proportion([[ours for _, ours in document] for document in marks])
        self.change = paired_change(
            [[ours - base for base, ours in document] for document in marks]
        )

        steps = [
            [divergence(*pair) for pair in zip(base.predictions, trial.predictions, strict=True)]
            for base, trial in pairs
            if trial.predictions and trial is not base
        ]
        self.text_repeats = text_repeats
        self.kl_by_step = [[step.kl for step in passage] for passage in steps]
        self.kl = positive_mean(self.kl_by_step) if steps else None
        self.kl_coverage = (
            fmean(step.coverage for each in steps for step in each) if steps else None
        )


def _counted_share(trials: Sequence[Trial]) -> float | None:
    """The share of the eligible queries that the server counted, in the phase where it is least.

    The phases are kept apart, or a prompt's many queries could hide a fault in decode.
    """
    shares = [
        sum(phase.counts.eligible_queries for phase in alike) / eligible
        for alike in zip(*(trial.phases for trial in trials), strict=True)
        if (eligible := sum(phase.eligible for phase in alike))
    ]
    return min(shares, default=None)
