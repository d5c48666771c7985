"""When the lossless mode drafts.

A *round* is some drafts and the exact step that verifies them. It pays if it gives a request more
tokens than plain steps would in the same time. That depends on the model, the GPU, the batch and
the text, so the policy measures it as the server runs.
"""

from collections import deque
from collections.abc import Mapping
from statistics import fmean, median

_REMEMBERED, _ENOUGH = 16, 4  # measurements of each kind
_LOAD_DRIFT = 1.25  # a batch whose contexts add up to this much more or less is another batch
_MEASURE_AGAIN_AFTER = 256  # steps
_ASSUMED_DRAFT_COST = 0.25  # in plain steps, where there are no times


class DraftPolicy:
    """Decides, step by step, between a round and a plain step.

    Args:
        exact_below: Steps whose mean context is shorter are always plain.
        timed: Whether to compare the times of the two. Otherwise only acceptance can stop drafts.
    """

    def __init__(self, drafts: int, exact_below: int, timed: bool) -> None:
        self._drafts, self._exact_below, self._timed = drafts, exact_below, timed
        self._measured: Mapping[str, int] = {}  # the batch when measuring began
        self._steps = 0  # since then
        self._tokens: deque[float] = deque(maxlen=_REMEMBERED)
        self._round_times: deque[float] = deque(maxlen=_REMEMBERED)
        self._plain_times: deque[float] = deque(maxlen=_REMEMBERED)

    def record_tokens(self, tokens: float) -> None:
        """Note the mean number of tokens that a round gave its requests."""
        self._tokens.append(tokens)

    def record_time(self, seconds: float, drafted: bool) -> None:
        """Note the time of a round or of a plain step, in which no prompt was computed."""
        (self._round_times if drafted else self._plain_times).append(seconds)

    def wants_drafts(self, contexts: Mapping[str, int], timeable: bool) -> bool:
        """Whether to draft for the generating requests, whose lengths are given by their ids.

        `timeable` is false if the step also computes a prompt.
        """
        if not contexts or fmean(contexts.values()) < self._exact_below:
            return False
        self._steps += 1
        if self._is_stale_for(contexts):
            self._measured, self._steps = contexts, 0
            for measurements in self._tokens, self._round_times, self._plain_times:
                measurements.clear()
        if len(self._tokens) < _ENOUGH:
            return True
        if self._timed and timeable and not self._has_times:
            return len(self._round_times) < _ENOUGH
        return fmean(self._tokens) > self._round_cost

    def _is_stale_for(self, contexts: Mapping[str, int]) -> bool:
        if self._steps >= _MEASURE_AGAIN_AFTER or contexts.keys().isdisjoint(self._measured):
            return True
        loads = sum(contexts.values()), sum(self._measured.values())
        return max(loads) > _LOAD_DRIFT * min(loads)

    @property
    def _has_times(self) -> bool:
        return min(len(self._round_times), len(self._plain_times)) >= _ENOUGH

    @property
    def _round_cost(self) -> float:
        """In plain steps."""
        if self._timed and self._has_times:
            return median(self._round_times) / median(self._plain_times)
        return 1 + self._drafts * _ASSUMED_DRAFT_COST
