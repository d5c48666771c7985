"""The KL divergence between two predictions, of which only the likeliest tokens are known."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import torch

TOP = 2048
"""How many logprobs a server is asked for at each step."""

_ROUNDING = 1e-6  # the error of a sum of float32 probabilities, and so the least that a rest can be


class Prediction(NamedTuple):
    """The likeliest next tokens at one step."""

    tokens: torch.Tensor  # ascending
    logprobs: torch.Tensor

    @classmethod
    def of(cls, logprobs: Mapping[int, float]) -> Self:
        tokens = sorted(logprobs)
        prediction = cls(torch.tensor(tokens), torch.tensor([logprobs[token] for token in tokens]))
        if not 0 < (total := prediction.logprobs.exp().sum()) < 1.01:
            raise ValueError(f"the model's output is broken: its probabilities sum to {total:.3g}")
        return prediction

    @property
    def likeliest(self) -> int:
        return int(self.tokens[self.logprobs.argmax()])


class Divergence(NamedTuple):
    kl: float  # in nats
    coverage: float  # exact's probability of the tokens that were compared one by one


def _shared(one: Prediction, other: Prediction) -> torch.Tensor:
    """The probabilities of the tokens that both list, and then of all the rest as one."""
    listed = one.logprobs[torch.isin(one.tokens, other.tokens)].double().exp()
    rest = (1 - listed.sum(0, keepdim=True)).clamp(min=_ROUNDING)
    outcomes = torch.cat([listed.clamp(min=torch.finfo(listed.dtype).tiny), rest])
    return outcomes / outcomes.sum()


def divergence(exact: Prediction, sparse: Prediction) -> Divergence:
    """A lower bound on KL(exact || sparse): merging the unlisted tokens can only lower it."""
    p, q = _shared(exact, sparse), _shared(sparse, exact)
    return Divergence(max(0.0, float((p * (p / q).log()).sum())), float(1 - p[-1]))
