"""Confirm that the lossless mode's output is exact attention's.

Each lossless server writes greedily. An exact server is then made to follow those tokens, and says
of every one how much likelier its own choice was. Comparing two free runs would not do: in 16 bits
a near-tie can go either way, and all that follows it then differs.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from nsa_backend._tools.engines import Server, VllmServer
from nsa_backend._tools.engines.server import Counts
from nsa_backend._tools.output import format_table
from nsa_backend._tools.runs import measure_each

from .plan import Plan
from .report import Report
from .setting import EXACT, Setting
from .trial import send_all
from .verdict import Verdict

MAX_GAP = 0.5  # in nats. A bf16 logit between 32 and 64 is rounded to a multiple of half this
_TOP = 20


class _Output(NamedTuple):
    """What one lossless server wrote on the documents of one length."""

    setting: Setting
    length: int
    completions: list[list[tuple[list[int], list[int]]]]  # by document, a prompt and its tokens
    counts: Counts


class Confirmation:
    """The verdict on one output. The attributes are its keys in results.json."""

    def __init__(self, output: _Output, gaps: list[float]) -> None:
        self.setting, self.settings = str(output.setting), output.setting.server_settings
        self.length, self.tokens = output.length, len(gaps)
        self.same_tokens, self.largest_gap = gaps.count(0), max(gaps)
        self.drafted_tokens = output.counts.drafted_tokens
        self.accepted_tokens = output.counts.accepted_tokens
        self.sparse_heads = output.counts.sparse_heads
        self.verdict = Verdict("holds")
        if self.largest_gap > MAX_GAP:
            reason = f"exact attention prefers another token by over {MAX_GAP} nats"
            self.verdict = Verdict("fails", reason)
        elif not (self.drafted_tokens and self.sparse_heads):
            self.verdict = Verdict("unclear", "no sparse draft was verified")


def _write(server: VllmServer, plan: Plan, setting: Setting, length: int) -> _Output:
    """Answer each document's questions, and continue its text."""
    before, completions = server.counts_and_metrics(), []
    for document in plan.documents[length]:
        server.generate(document.tokens, 1)  # which fills the prefix cache
        asked = [(document.tokens + each.tokens, each.new_tokens) for each in document.questions]
        if document.sequel:
            asked.append((document.tokens, len(document.sequel)))
        completions.append(
            [(prompt, server.generate(prompt, size).tokens) for prompt, size in asked]
        )
    return _Output(setting, length, completions, server.counts_and_metrics().since(before))


def _gaps(exact: Server, plan: Plan, output: _Output) -> Iterator[float]:
    """For each token of an output, how much likelier the exact server finds its own choice."""
    for document, written in zip(plan.documents[output.length], output.completions, strict=True):
        exact.generate(document.tokens, 1)
        for reply in send_all(EXACT, [partial(exact.force, *each, _TOP) for each in written]):
            for top, token in zip(reply.logprobs, reply.tokens, strict=True):
                yield max(top.values()) - top.get(token, min(top.values()))


def _cells(row: Confirmation) -> list[object]:
    accepted = f"{row.accepted_tokens / row.drafted_tokens:.0%}" if row.drafted_tokens else "-"
    same = f"{row.same_tokens} of {row.tokens}"
    return [row.setting, row.length, same, f"{row.largest_gap:.3f}", accepted, row.verdict]


def confirm_lossless(plan: Plan, report: Report) -> str:
    """Run each lossless server and then the exact one, and return the table of verdicts."""
    outputs: list[_Output] = []
    confirmations: list[Confirmation] = []

    def measure(setting: Setting, server: Server) -> None:
        assert isinstance(server, VllmServer)
        if setting != EXACT:
            outputs.extend(_write(server, plan, setting, length) for length in plan.documents)
            return
        for output in outputs:
            confirmations.append(Confirmation(output, list(_gaps(server, plan, output))))
            report.save(lossless=confirmations)

    exact, *lossless = plan.runs
    measure_each([*lossless, exact], plan.start, measure, report.fail)
    header = ["setting", "length", "exact's choice", "largest gap", "accepted", "verdict"]
    legend = "A gap is in nats. In 16 bits, rounding decides a few near-ties the other way."
    return f"{format_table([header, *map(_cells, confirmations)])}\n\n{legend}"
