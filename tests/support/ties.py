"""Hold a model's output to the oracle of sparse decode, allowing only for ties that it proves.

A token's chance is rounded to a power of two. It is *tied* if the oracle's bounds on float32's
rounding lie on both sides of one, so that it may rightly be drawn in either of two ways. A server
does not say how it drew. So where a step differs, the oracle tries that step's ties the other way,
and must then give the same logprob.
"""

from collections import Counter
from itertools import combinations
from unittest import mock

import torch

from support import oracle_sparse
from support.models import assert_greedy, reference_logprobs

ROUNDING = 2e-5  # what float32 leaves in a logprob where the draws agree
MOST_TIES = 3  # that may go the other way in one step


class _Oracle:
    """Runs a model of `make_sparse`. A query is named by its layer's turn and its context."""

    def __init__(self, model, completion):
        self.model, self.completion = model, completion
        self.settled = {}  # the draws of some queries, which take the place of the oracle's own
        self.decodes = {}  # of the latest pass

    def drawing(self):
        oracle, turns = self, Counter()

        class Decode(oracle_sparse.Decode):
            def draws(self):
                query = turns[len(self.k)], len(self.k)
                turns[len(self.k)] += 1
                self.own = oracle.settled[query] if query in oracle.settled else super().draws()
                oracle.decodes[query] = self
                return self.own

        return mock.patch.object(oracle_sparse, "Decode", Decode)

    def errors(self, steps):
        """Of the first logprobs of the completion."""
        tokens, self.decodes = self.completion.tokens[:steps], {}
        with self.drawing():
            logprobs = reference_logprobs(self.model, self.completion._replace(tokens=tokens))
        found = torch.tensor(self.completion.logprobs[:steps])
        return (logprobs[range(steps), tokens] - found).abs()

    def settle(self, step):
        """Find the ties that make this step agree, if any do, and return how many they are."""
        context = len(self.completion.prompt) + step
        self.settled |= {at: each.own for at, each in self.decodes.items() if at[1] < context}
        decodes = {at: each for at, each in self.decodes.items() if at[1] == context}
        ties = [(at, *tie) for at, decode in decodes.items() for tie in _other_draws(decode)]
        before = self.settled
        for count in range(1, MOST_TIES + 1):
            for chosen in combinations(ties, count):
                self.settled = before | {at: decodes[at].own.clone() for at, _, _ in chosen}
                for at, token, draw in chosen:
                    self.settled[at][token] = draw
                if self.errors(step + 1)[-1] < ROUNDING:
                    return count
        self.settled = before
        return 0


def _other_draws(decode):
    """Each tied token's index in the draws, with the draw that the oracle did not make."""
    least, _, most = decode.odds()
    for odds in least, most:
        draws = odds * decode._wins(odds)
        for token in map(tuple, (draws != decode.own).nonzero().tolist()):
            yield token, draws[token]


def assert_greedy_but_for_ties(model, completions, tolerance=1e-3):
    """`assert_greedy`, with its tolerance. Returns how many ties went the other way."""
    count = 0
    for completion in completions:
        oracle, steps = _Oracle(model, completion), len(completion.tokens)
        errors = oracle.errors(steps)
        for step in range(steps):  # a small difference too, since it moves the later keys
            if errors[step:].max() < tolerance:
                break
            if errors[step] > ROUNDING:
                count += oracle.settle(step)
                errors = oracle.errors(steps)
                assert errors[step] < tolerance, f"no tie explains {errors[step]} at step {step}"
        with oracle.drawing():
            assert_greedy(model, [completion], tolerance)
    return count
