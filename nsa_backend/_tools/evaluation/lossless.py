"""Confirm that the lossless mode's output is exact attention's.

Each lossless server writes greedily. An exact server is then made to follow those tokens, and says
of every one how much likelier its own choice was. Comparing two free runs would not do: in 16 bits
a near-tie can go either way, and all that follows it then differs.
"""

import argparse
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple, TypedDict

from nsa_backend._tools.engines import VllmServer
from nsa_backend._tools.output import format_table, note

from .plan import Plan
from .setting import EXACT, Setting
from .tasks import Document
from .verdict import Verdict

MAX_GAP = 0.5  # in nats. A bf16 logit between 32 and 64 is rounded to a multiple of half this
_TOP = 20


class Confirmation(TypedDict):
    settings: dict[str, object]
    length: int
    tokens: int
    same_tokens: int  # which exact attention finds likeliest too
    largest_gap: float  # between the logprobs of exact's choice and of the token
    drafted_tokens: int
    accepted_tokens: int
    sparse_heads: int
    verdict: dict[str, str]


class _Output(NamedTuple):
    """What one setting made of the documents of one length."""

    setting: Setting
    length: int
    completions: list[list[tuple[list[int], list[int]]]]  # by document, a prompt and its tokens
    drafted: int
    accepted: int
    sparse_heads: int


@contextmanager
def _serving(
    options: argparse.Namespace, plan: Plan, setting: Setting
) -> Iterator[tuple[VllmServer, Executor]]:
    log = options.output / setting.log_name
    note(f"{setting}: starting a server, which logs to {log}")
    arguments = options.model, options.engine_arguments, log, setting.server_settings
    with (
        ThreadPoolExecutor(setting.concurrency) as pool,
        VllmServer.for_eval(*arguments, plan.longest, _TOP if setting == EXACT else 0) as server,
    ):
        yield server, pool


def _requests(document: Document) -> list[tuple[list[int], int]]:
    """Each question, and the document's own continuation, with the tokens to generate."""
    asked = [(document.tokens + each.tokens, each.new_tokens) for each in document.questions]
    return asked + [(document.tokens, len(document.sequel))] * bool(document.sequel)


def _write(options: argparse.Namespace, plan: Plan, setting: Setting) -> Iterator[_Output]:
    def counts() -> tuple[int, int, int]:
        return *server.draft_counts(), server.counts().sparse_heads

    with _serving(options, plan, setting) as (server, pool):
        for length, documents in plan.documents.items():
            before, completions = counts(), []
            for document in documents:
                server.generate(document.tokens, 1)  # which fills the prefix cache
                prompts, sizes = zip(*_requests(document), strict=True)
                written = [reply.tokens for reply in pool.map(server.generate, prompts, sizes)]
                completions.append([*zip(prompts, written, strict=True)])
            counted = (now - then for now, then in zip(counts(), before, strict=True))
            yield _Output(setting, length, completions, *counted)


def _gaps(server: VllmServer, prompt: list[int], tokens: list[int]) -> list[float]:
    steps = zip(server.force(prompt, tokens, _TOP).logprobs, tokens, strict=True)
    return [max(top.values()) - top.get(token, min(top.values())) for top, token in steps]


def _judge(output: _Output, largest_gap: float) -> Verdict:
    if largest_gap > MAX_GAP:
        return Verdict("fails", f"exact attention prefers another token by over {MAX_GAP} nats")
    if not (output.drafted and output.sparse_heads):
        return Verdict("unclear", "no sparse draft was verified")
    return Verdict("holds")


def confirm(options: argparse.Namespace, plan: Plan) -> Iterator[Confirmation]:
    outputs = [output for each in list(plan.runs)[1:] for output in _write(options, plan, each)]
    with _serving(options, plan, EXACT) as (server, pool):
        for output in outputs:
            gaps: list[float] = []
            for document, completions in zip(
                plan.documents[output.length], output.completions, strict=True
            ):
                server.generate(document.tokens, 1)
                for each in pool.map(lambda pair: _gaps(server, *pair), completions):
                    gaps += each
            yield Confirmation(
                settings=output.setting.server_settings,
                length=output.length,
                tokens=len(gaps),
                same_tokens=gaps.count(0),
                largest_gap=max(gaps),
                drafted_tokens=output.drafted,
                accepted_tokens=output.accepted,
                sparse_heads=output.sparse_heads,
                verdict=_judge(output, max(gaps))._asdict(),
            )


def format_confirmations(rows: Sequence[Confirmation]) -> str:
    table = [["drafts' budget", "length", "exact's choice", "largest gap", "accepted", "verdict"]]
    for row in rows:
        settings, drafted = row["settings"], row["drafted_tokens"]
        table.append(
            [
                str(settings.get("budget") or f"a share of {settings['budget_share']}"),
                str(row["length"]),
                f"{row['same_tokens']} of {row['tokens']}",
                f"{row['largest_gap']:.3f}",
                f"{row['accepted_tokens'] / drafted:.0%}" if drafted else "-",
                str(Verdict(**row["verdict"])),  # type: ignore[arg-type]
            ]
        )
    legend = "A gap is in nats. In 16 bits, rounding decides a few near-ties the other way."
    return f"{format_table(table)}\n\n{legend}"
