"""Run one document on one server."""

import operator
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from nsa_backend._tools.engines.server import Counts, Reply, Server

from .divergence import Prediction
from .plan import Plan
from .setting import Setting
from .tasks import Document


@dataclass(frozen=True)
class Answer:
    task: str
    depth: float
    expected: str
    completion: str
    correct: bool


class Phase(NamedTuple):
    """What a server counted during some requests, and how many queries it had to count."""

    counts: Counts
    eligible: int


class Trial(NamedTuple):
    """What a server made of one document."""

    answers: list[Answer]
    predictions: list[Prediction]  # of the sequel's tokens, each made by a decode step
    phases: tuple[Phase, ...]  # the document's prefill, and then all that follows it


def send_all(setting: Setting, requests: Iterable[Callable[[], Reply]]) -> list[Reply]:
    """Send requests on one document, as many at once as the setting allows."""
    pool = ThreadPoolExecutor(setting.concurrency)
    try:
        return list(pool.map(operator.call, requests))
    finally:  # after an interrupt, the threads are free only once the server has stopped
        pool.shutdown(wait=False)


def _phase(setting: Setting, replies: list[Reply], counts: Counts) -> Phase:
    return Phase(counts, sum(map(setting.eligible_in, replies)))


def run_trial(server: Server, plan: Plan, setting: Setting, document: Document) -> Trial:
    """Fill the prefix cache with the document, and then run its questions and its sequel."""
    before, tokens, sequel = server.counts(), document.tokens, document.sequel
    filling, filled = server.generate(tokens, 1), server.counts()
    requests = [
        partial(server.generate, tokens + question.tokens, question.new_tokens)
        for question in document.questions
    ]
    if sequel:
        requests.append(partial(server.force, tokens + sequel[:1], sequel[1:], plan.top))
    replies, answers = send_all(setting, requests), []
    for question, reply in zip(document.questions, replies, strict=False):
        completion = plan.tokenizer.decode(reply.tokens)
        correct = question.is_answered_by(completion)
        answers.append(Answer(question.task, question.depth, question.answer, completion, correct))
    predictions = [*map(Prediction.of, replies[-1].logprobs)][1:] if sequel else []  # of decode
    prefill = _phase(setting, [filling], filled.since(before))
    rest = _phase(setting, replies, server.counts().since(filled))
    return Trial(answers, predictions, (prefill, rest))
