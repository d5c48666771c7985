"""Compare each setting with exact attention on the user's own requests, or on conversations.

The exact server continues each request greedily. Every server is then forced through that
continuation, so all predict the same tokens from the same text. A conversation is sent turn by
turn, and its recorded replies take the place of continuations.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, zip_longest
from statistics import fmean
from typing import NamedTuple

from nsa_backend._tools.engines import Server
from nsa_backend._tools.output import format_table, plain, progress
from nsa_backend._tools.runs import measure_each

from .conversations import Turn, until_end
from .divergence import Prediction, divergence
from .intervals import positive_mean
from .plan import Plan
from .rendering import Requests
from .report import Report
from .setting import EXACT, Setting
from .verdict import MAX_KL, MIN_DOCUMENTS, Verdict

_WORST = 3


class _Continuation(NamedTuple):
    """What the exact server made of one prompt."""

    prompt: list[int]
    cached: int
    tokens: list[int]
    predictions: list[Prediction]


@dataclass
class TurnOutcome:
    """What a setting made of one prompt."""

    length: int
    cached: int  # the prompt's tokens that this server found in its prefix cache
    exact_cached: int  # likewise for the exact server
    selected: bool  # whether any of its queries did
    too_short: bool  # for any to select
    kl_by_step: list[float]
    same_tokens: int  # the steps at which the likeliest token was exact's


@dataclass
class Outcome(TurnOutcome):
    """What a setting made of one request. Of a conversation, that is its last turn."""

    line: int | None
    custom_id: str | float | None
    earlier_turns: list[TurnOutcome]

    @property
    def turns(self) -> list[TurnOutcome]:
        return [*self.earlier_turns, self]

    @property
    def misses(self) -> int:
        """The turns at which a server found under half of the previous prompt in its cache.

        A previous prompt that was too short to select is exact however it is computed.
        """
        return sum(
            min(turn.cached, turn.exact_cached) < previous.length / 2
            for previous, turn in pairwise(self.turns)
            if not previous.too_short
        )


@dataclass
class Comparison:
    setting: str
    settings: dict[str, object] | None  # None for the baseline
    stands_for: list[str]  # the other settings that have the same budgets on these requests
    requests: list[Outcome]


def _continue(server: Server, plan: Plan, turn: Turn) -> _Continuation:
    written, tokens = None, turn.reply
    if tokens is None:
        written = server.generate(turn.tokens, turn.new_tokens)
        tokens = until_end(written.tokens, plan.end_tokens)
    forced = server.force(turn.tokens, tokens, plan.top)
    predictions = [*map(Prediction.of, forced.logprobs)]
    return _Continuation(turn.tokens, (written or forced).cached, tokens, predictions)


def _follow(server: Server, plan: Plan, setting: Setting, exact: _Continuation) -> TurnOutcome:
    """Force a continuation. It runs alone, so the server's counters say whether it selected."""
    before, forced = server.counts(), server.force(exact.prompt, exact.tokens, plan.top)
    pairs = list(zip(exact.predictions, map(Prediction.of, forced.logprobs), strict=True))
    return TurnOutcome(
        length=len(exact.prompt),
        cached=forced.cached,
        exact_cached=exact.cached,
        selected=server.counts().since(before).sparse_heads > 0,
        too_short=not (setting.backend or setting.eligible_in(forced)),
        kl_by_step=[divergence(*pair).kl for pair in pairs],
        same_tokens=sum(theirs.likeliest == ours.likeliest for theirs, ours in pairs),
    )


def compare_requests(plan: Plan, report: Report) -> str:
    """Run every request under every setting, and return the tables."""
    assert plan.requests is not None
    usable, too_short, too_long = (
        plan.requests.usable,
        plan.requests.too_short,
        plan.requests.too_long,
    )
    exact: list[list[_Continuation]] = []  # by request and turn
    comparisons: list[Comparison] = []
    file = str(plan.options.prompts or plan.options.text)
    results = dict(file=file, too_short=too_short, too_long=too_long, comparisons=comparisons)

    def measure(setting: Setting, server: Server) -> None:
        requests = progress(str(setting), usable, len(usable))
        if setting == EXACT:
            exact.extend(
                [_continue(server, plan, turn) for turn in each.turns] for each in requests
            )
            return
        outcomes = []
        for (line, name, _), turns in zip(requests, exact, strict=True):
            *earlier, last = (_follow(server, plan, setting, turn) for turn in turns)
            outcomes.append(Outcome(**vars(last), line=line, custom_id=name, earlier_turns=earlier))
        settings = None if setting.backend else setting.server_settings
        others = [str(other) for other in plan.runs[setting] if other != setting]
        comparisons.append(Comparison(str(setting), settings, others, outcomes))
        report.save(prompts=results)

    measure_each(plan.runs, plan.start, measure, report.fail)
    return _format(comparisons, plan.requests)


def _judge(outcomes: Sequence[Outcome]) -> Verdict:
    if any(outcome.misses for outcome in outcomes):
        return Verdict("unclear", "some turns missed the prefix cache")
    if not all(outcome.selected for outcome in outcomes):
        return Verdict("unclear", "some did not select")
    if len(outcomes) < MIN_DOCUMENTS:
        return Verdict("unclear", f"needs {MIN_DOCUMENTS} requests")
    kl = positive_mean([outcome.kl_by_step for outcome in outcomes])
    if kl.value > MAX_KL:
        return Verdict("fails", f"KL is over {MAX_KL}")
    if (kl.high or 0) > 2 * MAX_KL:
        return Verdict("unclear", "the interval is too wide; add requests")
    return Verdict("holds")


def _rows_by_length(comparison: Comparison) -> Iterator[list[object]]:
    """A row for each doubling of the prompts' length."""
    by_length = defaultdict(list)
    for outcome in comparison.requests:
        if not outcome.too_short:
            by_length[outcome.length.bit_length()].append(outcome)
    for _, outcomes in sorted(by_length.items()):
        lengths = [outcome.length for outcome in outcomes]
        steps = [outcome.kl_by_step for outcome in outcomes]
        yield [
            comparison.setting,
            f"{min(lengths)} to {max(lengths)}",
            len(outcomes),
            f"{positive_mean(steps):.4f}",
            f"{sum(outcome.same_tokens for outcome in outcomes)} of {sum(map(len, steps))}",
            _judge(outcomes) if comparison.settings else "-",
        ]


def _rows_by_turn(comparison: Comparison) -> Iterator[list[object]]:
    """A row for each turn, with the means over the conversations that reach it."""
    for number, column in enumerate(zip_longest(*(each.turns for each in comparison.requests)), 1):
        turns = [turn for turn in column if turn]
        length, cached = fmean(turn.length for turn in turns), fmean(turn.cached for turn in turns)
        kl = fmean(step for turn in turns for step in turn.kl_by_step)
        yield [comparison.setting, number, len(turns), round(length), round(cached), f"{kl:.4f}"]


def _remarks(comparison: Comparison, requests: Requests) -> Iterator[str]:
    name, outcomes = comparison.setting, comparison.requests
    if comparison.stands_for:
        yield f"{name} has the budgets of {', '.join(comparison.stands_for)} on these requests."
    if misses := sum(outcome.misses for outcome in outcomes):
        yield (
            f"{name}: {misses} turns missed the prefix cache, so they were computed whole. It "
            "must be on and hold a conversation, and the chat template must keep earlier turns."
        )
    if not comparison.settings:
        return
    long = [outcome for outcome in outcomes if not outcome.too_short]
    read = len(requests.too_short) + len(outcomes)
    yield f"{name}: {read - len(long)} of {read} requests were too short to select."
    in_a_file = (outcome for outcome in long if outcome.line)
    for outcome in sorted(in_a_file, key=lambda outcome: -fmean(outcome.kl_by_step))[:_WORST]:
        named = "" if outcome.custom_id is None else f" ({plain(outcome.custom_id)})"
        kl = fmean(outcome.kl_by_step)
        yield f"  Among the worst: line {outcome.line}{named}, with a KL of {kl:.4f}."


def _format(comparisons: Sequence[Comparison], requests: Requests) -> str:
    lines = []
    if any(len(request.turns) > 1 for request in requests.usable):
        header = ["setting", "turn", "conversations", "prompt tokens", "cached", "KL"]
        rows = (row for each in comparisons for row in _rows_by_turn(each))
        lines += [format_table([header, *rows]), "", "At the last turn:"]
    header = ["setting", "prompt tokens", "requests", "KL", "same next token", "verdict"]
    rows = (row for each in comparisons for row in _rows_by_length(each))
    lines += [format_table([header, *rows]), ""]
    lines += [remark for each in comparisons for remark in _remarks(each, requests)]
    if long := requests.too_long:
        lines.append(f"{len(long)} were too long for the model, the first on line {long[0]}.")
    return "\n".join(lines)
