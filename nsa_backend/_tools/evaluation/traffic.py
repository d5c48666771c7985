"""Compare each setting with exact attention on the user's own requests.

The exact server continues each request greedily. Every server is then forced through that
continuation, so all predict the same tokens from the same text.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple, TypedDict

from nsa_backend._tools.engines import ENGINES, Server
from nsa_backend._tools.output import format_table, note, plain, progress

from .divergence import TOP, Prediction, divergence
from .intervals import positive_mean
from .plan import Plan
from .rendering import Request, Requests, Wanted, render_requests
from .setting import EXACT, Setting
from .verdict import MAX_KL, MIN_DOCUMENTS, Verdict

_WORST = 3
RENDER_LOG = "render.log"


class Outcome(TypedDict):
    """What a setting made of one request."""

    line: int
    custom_id: str | float | None
    length: int
    selected: bool  # whether any of its queries did
    too_short: bool  # for any to select
    kl_by_step: list[float]
    same_tokens: int  # the steps at which the likeliest token was exact's


class Comparison(TypedDict):
    setting: str
    settings: dict[str, object] | None  # None for the baseline
    stands_for: list[str]  # the other settings that have the same budgets on these requests
    requests: list[Outcome]


class _Continuation(NamedTuple):
    request: Request
    tokens: list[int]
    predictions: list[Prediction]


def with_requests(options: argparse.Namespace, plan: Plan) -> Plan:
    """Complete the plan with the prompts that a server makes of the user's requests."""
    shortest = min(rule.selects_from for each in plan.settings for rule in each.rules if rule)
    wanted, log = Wanted(options.requests, options.steps, shortest), options.output / RENDER_LOG
    note(f"Rendering the requests: starting a server, which logs to {log}")
    with ENGINES[plan.engine].for_rendering(options.model, options.engine_arguments, log) as server:
        requests = render_requests(server, options.prompts, plan.entries, wanted)
    return replace(plan, entries=(), requests=requests)


def _predict(server: Server, plan: Plan, prompt: list[int], tokens: list[int]) -> list[Prediction]:
    return [*map(Prediction.of, server.force(prompt, tokens, min(TOP, plan.vocabulary)).logprobs)]


def _continue(server: Server, plan: Plan, request: Request) -> _Continuation:
    tokens = server.generate(request.tokens, request.new_tokens).tokens
    ends = (step for step, token in enumerate(tokens, 1) if token in plan.end_tokens)
    tokens = tokens[: next(ends, None)]
    return _Continuation(request, tokens, _predict(server, plan, request.tokens, tokens))


def _follow(server: Server, plan: Plan, setting: Setting, exact: _Continuation) -> Outcome:
    request, before = exact.request, server.counts()
    found = _predict(server, plan, request.tokens, exact.tokens)
    pairs = list(zip(exact.predictions, found, strict=True))
    length = len(request.tokens)
    return Outcome(
        line=request.line,
        custom_id=request.name,
        length=length,
        selected=server.counts().since(before).sparse_heads > 0,
        too_short=not setting.backend
        and not setting.eligible(range(length), range(length, length + len(pairs) - 1)),
        kl_by_step=[divergence(*pair).kl for pair in pairs],
        same_tokens=sum(theirs.likeliest == ours.likeliest for theirs, ours in pairs),
    )


def compare(options: argparse.Namespace, plan: Plan) -> Iterator[Comparison]:
    """Run one request at a time, so that the counters say which ones selected."""
    assert plan.requests is not None
    continuations: list[_Continuation] = []
    for setting, group in plan.runs.items():
        log = options.output / setting.log_name
        note(f"{setting}: starting a server, which logs to {log}")
        arguments = options.model, options.engine_arguments, log, setting.server_backend
        with ENGINES[plan.engine].for_eval(*arguments, plan.longest, TOP) as server:
            if setting == EXACT:
                continued = (_continue(server, plan, each) for each in plan.requests.usable)
                continuations = [*progress(str(setting), continued, len(plan.requests.usable))]
                continue
            followed = (_follow(server, plan, setting, each) for each in continuations)
            outcomes = [*progress(str(setting), followed, len(continuations))]
        yield Comparison(
            setting=str(setting),
            settings=None if setting.backend else setting.server_settings,
            stands_for=[str(other) for other in group if other != setting],
            requests=outcomes,
        )


def _judge(outcomes: Sequence[Outcome]) -> Verdict:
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


def _remarks(comparison: Comparison, requests: Requests) -> Iterator[str]:
    name, outcomes = comparison["setting"], comparison["requests"]
    if comparison["stands_for"]:
        yield f"{name} has the budgets of {', '.join(comparison['stands_for'])} on these requests."
    if not comparison["settings"]:
        return
    long = [outcome for outcome in outcomes if not outcome["too_short"]]
    read = len(requests.too_short) + len(outcomes)
    yield f"{name}: {read - len(long)} of {read} requests were too short to select."
    for outcome in sorted(long, key=lambda outcome: -fmean(outcome["kl_by_step"]))[:_WORST]:
        named = f" ({plain(outcome['custom_id'])})" if outcome["custom_id"] is not None else ""
        kl = fmean(outcome["kl_by_step"])
        yield f"  Among the worst: line {outcome['line']}{named}, with a KL of {kl:.4f}."


def format_comparisons(comparisons: Sequence[Comparison], requests: Requests) -> str:
    header = ["setting", "prompt tokens", "requests", "KL", "same next token", "verdict"]
    table = format_table([header, *(row for each in comparisons for row in _rows(each))])
    remarks = [remark for each in comparisons for remark in _remarks(each, requests)]
    if lines := requests.too_long:
        remarks.append(f"{len(lines)} were too long for the model, the first on line {lines[0]}.")
    return "\n".join([table, "", *remarks])
