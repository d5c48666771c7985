"""Run one document on one server."""

from concurrent.futures import Executor
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

from nsa_backend._tools.engines import Server
from nsa_backend._tools.engines.server import Counts, Reply

from .divergence import TOP, Prediction
from .plan import Plan
from .setting import Setting
from .tasks import Document


class Answer(TypedDict):
    task: str
    depth: float
    expected: str
    completion: str
    correct: bool


class Phase(NamedTuple):
    """Some requests: what the workers counted, and how many queries they had to count."""

    counts: Counts
    eligible: int


@dataclass(frozen=True)
class Trial:
    """What a server made of one document."""

    answers: list[Answer]
    predictions: list[Prediction]  # of the sequel's tokens, each made by a decode step
    phases: tuple[Phase, ...]  # the document's prefill, and then all that follows it


def _phase(setting: Setting, replies: list[Reply], counts: Counts) -> Phase:
    eligible = (
        setting.eligible(range(cached, length), range(length, length + len(output) - 1))
        for length, cached, output, _ in replies
    )
    return Phase(counts, sum(eligible))


def run_trial(
    server: Server, pool: Executor, plan: Plan, setting: Setting, document: Document
) -> Trial:
    """Fill the prefix cache with the document, and then run its questions and sequel in `pool`."""
    before, tokens, sequel = server.counts(), document.tokens, document.sequel
    filling, filled = server.generate(tokens, 1), server.counts()
    top = min(TOP, plan.vocabulary)
    forced = pool.submit(server.force, tokens + sequel[:1], sequel[1:], top) if sequel else None
    asked = [
        pool.submit(server.generate, tokens + question.tokens, question.new_tokens)
        for question in document.questions
    ]
    answers, replies = [], []
    for question, future in zip(document.questions, asked, strict=True):
        replies.append(future.result())
        completion = plan.tokenizer.decode(replies[-1].tokens)
        answers.append(
            Answer(
                task=question.task,
                depth=question.depth,
                expected=question.answer,
                completion=completion,
                correct=question.is_answered_by(completion),
            )
        )
    predictions = []
    if forced is not None:
        replies.append(forced.result())
        predictions = [*map(Prediction.of, replies[-1].logprobs)][1:]  # the first is prefill's
    prefill = _phase(setting, [filling], filled.since(before))
    rest = _phase(setting, replies, server.counts().since(filled))
    return Trial(answers, predictions, (prefill, rest))
