"""Compare each setting with exact attention on the user's own requests.

The exact server continues each request greedily. Every server is then forced through that
continuation, so all predict the same tokens from the same text. A conversation is sent turn by
turn, and its recorded replies take the place of continuations.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise, zip_longest
from statistics import fmean
from typing import NamedTuple, TypedDict

from nsa_backend._tools.engines import ENGINES, Server
from nsa_backend._tools.limits import MAX_STEPS, check_limit
from nsa_backend._tools.output import format_table, note, plain, progress

from .conversations import Turn, until_end
from .divergence import TOP, Prediction, divergence
from .intervals import positive_mean
from .plan import Plan
from .rendering import Request, Requests, Wanted, render_requests
from .setting import EXACT, Setting
from .verdict import MAX_KL, MIN_DOCUMENTS, Verdict

_WORST = 3
RENDER_LOG = "render.log"


class TurnOutcome(TypedDict):
    """What a setting made of one prompt."""

    length: int
    cached: int  # the prompt's tokens that this server found in its prefix cache
    exact_cached: int  # likewise for the exact server
    selected: bool  # whether any of its queries did
    too_short: bool  # for any to select
    kl_by_step: list[float]
    same_tokens: int  # the steps at which the likeliest token was exact's


class Outcome(TurnOutcome):
    """What a setting made of one request. Of a conversation, that is its last turn."""

    line: int | None
    custom_id: str | float | None
    earlier_turns: list[TurnOutcome]


class Comparison(TypedDict):
    setting: str
    settings: dict[str, object] | None  # None for the baseline
    stands_for: list[str]  # the other settings that have the same budgets on these requests
    requests: list[Outcome]


class _Continuation(NamedTuple):
    """What the exact server made of one prompt."""

    prompt: list[int]
    cached: int
    tokens: list[int]
    predictions: list[Prediction]


def with_requests(options: argparse.Namespace, plan: Plan) -> Plan:
    """Complete the plan with the prompts that a server makes of the user's requests."""
    shortest = min(rule.selects_from for each in plan.settings for rule in each.rules if rule)
    wanted = Wanted(options.requests, options.steps, shortest, options.replay, plan.end_tokens)
    log = options.output / RENDER_LOG
    note(f"Rendering the requests: starting a server, which logs to {log}")
    with ENGINES[plan.engine].for_rendering(options.model, options.engine_arguments, log) as server:
        requests = render_requests(server, options.prompts, plan.entries, wanted)
    steps = sum(turn.new_tokens for request in requests.usable for turn in request.turns)
    check_limit("--steps, over all turns,", steps, MAX_STEPS)
    return replace(plan, entries=(), requests=requests)


def _continue(server: Server, plan: Plan, turn: Turn) -> _Continuation:
    written, tokens = None, turn.reply
    if tokens is None:
        written = server.generate(turn.tokens, turn.new_tokens)
        tokens = until_end(written.tokens, plan.end_tokens)
    forced = server.force(turn.tokens, tokens, min(TOP, plan.vocabulary))
    predictions = [*map(Prediction.of, forced.logprobs)]
    return _Continuation(turn.tokens, (written or forced).cached, tokens, predictions)


def _follow_turn(server: Server, plan: Plan, setting: Setting, exact: _Continuation) -> TurnOutcome:
    before, length = server.counts(), len(exact.prompt)
    forced = server.force(exact.prompt, exact.tokens, min(TOP, plan.vocabulary))
    pairs = list(zip(exact.predictions, map(Prediction.of, forced.logprobs), strict=True))
    eligible = setting.eligible(
        range(forced.cached, length), range(length, length + len(pairs) - 1)
    )
    return TurnOutcome(
        length=length,
        cached=forced.cached,
        exact_cached=exact.cached,
        selected=server.counts().since(before).sparse_heads > 0,
        too_short=not (setting.backend or eligible),
        kl_by_step=[divergence(*pair).kl for pair in pairs],
        same_tokens=sum(theirs.likeliest == ours.likeliest for theirs, ours in pairs),
    )


def _follow(
    server: Server, plan: Plan, setting: Setting, request: Request, exact: list[_Continuation]
) -> Outcome:
    *earlier, last = [_follow_turn(server, plan, setting, turn) for turn in exact]
    return Outcome(line=request.line, custom_id=request.name, earlier_turns=earlier, **last)


def compare(options: argparse.Namespace, plan: Plan) -> Iterator[Comparison]:
    """Run one request at a time, so that the counters say which ones selected."""
    assert plan.requests is not None
    requests = plan.requests.usable
    continuations: list[list[_Continuation]] = []
    for setting, group in plan.runs.items():
        log = options.output / setting.log_name
        note(f"{setting}: starting a server, which logs to {log}")
        arguments = options.model, options.engine_arguments, log, setting.server_backend
        with ENGINES[plan.engine].for_eval(*arguments, plan.longest, TOP) as server:
            if setting == EXACT:
                continued = ([_continue(server, plan, t) for t in each.turns] for each in requests)
                continuations = [*progress(str(setting), continued, len(requests))]
                continue
            pairs = zip(requests, continuations, strict=True)
            followed = (_follow(server, plan, setting, *pair) for pair in pairs)
            outcomes = [*progress(str(setting), followed, len(continuations))]
        yield Comparison(
            setting=str(setting),
            settings=None if setting.backend else setting.server_settings,
            stands_for=[str(other) for other in group if other != setting],
            requests=outcomes,
        )


def _turns(outcome: Outcome) -> list[TurnOutcome]:
    return [*outcome["earlier_turns"], outcome]


def _misses(outcome: Outcome) -> int:
    """Count the turns at which a server found under half of the previous prompt in its cache.

    A previous prompt that was too short to select is exact however it is computed.
    """
    return sum(
        min(turn["cached"], turn["exact_cached"]) < previous["length"] / 2
        for previous, turn in pairwise(_turns(outcome))
        if not previous["too_short"]
    )


def _judge(outcomes: Sequence[Outcome]) -> Verdict:
    if any(map(_misses, outcomes)):
        return Verdict("unclear", "some turns missed the prefix cache")
    if not all(outcome["selected"] for outcome in outcomes):
        return Verdict("unclear", "some did not select")
    if len(outcomes) < MIN_DOCUMENTS:
        return Verdict("unclear", f"needs {MIN_DOCUMENTS} requests")
    kl = positive_mean([outcome["kl_by_step"] for outcome in outcomes])
    if kl["value"] > MAX_KL:
        return Verdict("fails", f"KL is over {MAX_KL}")
    if (kl["high"] or 0) > 2 * MAX_KL:
        return Verdict("unclear", "the interval is too wide; add requests")
    return Verdict("holds")


def _rows(comparison: Comparison) -> Iterator[list[str]]:
    """A row for each doubling of the prompts' length."""
    by_length = defaultdict(list)
    for outcome in comparison["requests"]:
        if not outcome["too_short"]:
            by_length[outcome["length"].bit_length()].append(outcome)
    for _, outcomes in sorted(by_length.items()):
        lengths = [outcome["length"] for outcome in outcomes]
        steps = [outcome["kl_by_step"] for outcome in outcomes]
        kl, same = positive_mean(steps), sum(outcome["same_tokens"] for outcome in outcomes)
        high = "inf" if kl["high"] is None else f"{kl['high']:.4f}"
        yield [
            comparison["setting"],
            f"{min(lengths)} to {max(lengths)}",
            str(len(outcomes)),
            f"{kl['value']:.4f} [{kl['low']:.4f}, {high}]",
            f"{same} of {sum(map(len, steps))}",
            str(_judge(outcomes)) if comparison["settings"] else "-",
        ]


def _rows_by_turn(comparison: Comparison) -> Iterator[list[object]]:
    """A row for each turn, over the conversations that reach it."""
    for number, column in enumerate(zip_longest(*map(_turns, comparison["requests"])), 1):
        turns = [turn for turn in column if turn]
        sizes = (round(fmean(turn[key] for turn in turns)) for key in ("length", "cached"))
        kl = fmean(step for turn in turns for step in turn["kl_by_step"])
        yield [comparison["setting"], number, len(turns), *sizes, f"{kl:.4f}"]


def _remarks(comparison: Comparison, requests: Requests) -> Iterator[str]:
    name, outcomes = comparison["setting"], comparison["requests"]
    if comparison["stands_for"]:
        yield f"{name} has the budgets of {', '.join(comparison['stands_for'])} on these requests."
    if misses := sum(map(_misses, outcomes)):
        yield (
            f"{name}: {misses} turns missed the prefix cache, so they were computed whole. It "
            "must be on and hold a conversation, and the chat template must keep earlier turns."
        )
    if not comparison["settings"]:
        return
    long = [outcome for outcome in outcomes if not outcome["too_short"]]
    read = len(requests.too_short) + len(outcomes)
    yield f"{name}: {read - len(long)} of {read} requests were too short to select."
    lines = (outcome for outcome in long if outcome["line"])
    for outcome in sorted(lines, key=lambda outcome: -fmean(outcome["kl_by_step"]))[:_WORST]:
        named = f" ({plain(outcome['custom_id'])})" if outcome["custom_id"] is not None else ""
        kl = fmean(outcome["kl_by_step"])
        yield f"  Among the worst: line {outcome['line']}{named}, with a KL of {kl:.4f}."


def format_comparisons(comparisons: Sequence[Comparison], requests: Requests) -> str:
    header = ["setting", "prompt tokens", "requests", "KL", "same next token", "verdict"]
    table = format_table([header, *(row for each in comparisons for row in _rows(each))])
    if any(len(request.turns) > 1 for request in requests.usable):
        header = ["setting", "turn", "conversations", "prompt tokens", "cached", "KL"]
        rows = (row for each in comparisons for row in _rows_by_turn(each))
        table = f"{format_table([header, *rows])}\n\nAt the last turn:\n{table}"
    remarks = [remark for each in comparisons for remark in _remarks(each, requests)]
    if lines := requests.too_long:
        remarks.append(f"{len(lines)} were too long for the model, the first on line {lines[0]}.")
    return "\n".join([table, "", *remarks])
