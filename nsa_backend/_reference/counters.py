"""What the PyTorch path adds to the counters of `nsa_kernels.common.counters`."""

from collections import Counter

import torch

from nsa_backend._core.summary import BLOCK_SIZE
from nsa_kernels.common.counters import HISTOGRAMS, MASS_EDGES, MASS_UNIT
from nsa_kernels.common.draw_rule import TEAM

from .draws import Drawn
from .request import Request


def _phase(request: Request) -> str:
    return "decode" if request.is_decode else "prefill"


def tally(request: Request, selecting: int) -> Counter[str]:
    """The request's queries that cannot select, and the keys that all its queries see."""
    queries = len(request.tokens) if request.length > 1 else 0  # or else it may be padding
    reason = "force_exact" if request.force_exact else "short" if request.is_decode else "prompt"
    keys = sum(range(request.length - queries + 1, request.length + 1))
    return Counter({f"{reason}_queries": queries - selecting, f"{_phase(request)}_keys": keys})


def _histogram(name: str, dropped: torch.Tensor) -> Counter[str]:
    shares, (total, *names) = dropped.flatten().nan_to_num(0), HISTOGRAMS[name]
    buckets = torch.bucketize(shares, shares.new_tensor(MASS_EDGES))
    counts = Counter(names[bucket] for bucket in buckets.tolist())
    counts[total] = int((shares * MASS_UNIT.value).round().long().sum())
    return counts


def of_blocks(drawn: Drawn) -> Counter[str]:
    """The counts of one query block of prompt tokens."""
    counts, queries = _histogram("prefill_dropped_mass", drawn.dropped), drawn.dropped.shape[2]
    counts["prefill_skipped_keys"] = int((drawn.times == 0).sum()) * BLOCK_SIZE * queries
    return counts + Counter(sparse_queries=queries, sparse_heads=queries * len(drawn.times))


def of_tokens(drawn: Drawn) -> Counter[str]:
    """The counts of one generating query."""
    counts, of_teams = _histogram("dropped_mass", drawn.dropped), drawn.times[:, :: TEAM.value]
    counts["decode_skipped_keys"] = int((of_teams == 0).sum()) // of_teams.shape[1]
    return counts + Counter(sparse_queries=1, sparse_heads=len(drawn.times))
