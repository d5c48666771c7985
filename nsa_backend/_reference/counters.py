"""What the PyTorch path adds to the counters of `nsa_kernels.common.counters`."""

from collections import Counter

import torch

from nsa_kernels.common.block_indices import TopK
from nsa_kernels.common.counters import MASS_BUCKETS, MASS_EDGES, MASS_UNIT

from .request import Request


def _phase(request: Request) -> str:
    return "decode" if request.generating else "prefill"


def tally(request: Request, selecting: int) -> Counter[str]:
    """The request's queries that cannot select, and the keys that all its queries see."""
    queries = len(request.tokens) if request.length > 1 else 0  # or else it may be padding
    reason = "spared" if request.spared else "short" if request.generating else "prompt"
    keys = sum(range(request.length - queries + 1, request.length + 1))
    return Counter({f"{reason}_queries": queries - selecting, f"{_phase(request)}_keys": keys})


def selection(
    request: Request, position: torch.Tensor, rule: TopK, blind: torch.Tensor
) -> Counter[str]:
    """The counts of the query block at those positions, whose `blind` KV heads are exact."""
    queries, heads, end = len(position), int((~blind).sum()), int(position[-1]) + 1
    if not request.generating:
        end += -end % rule.block
    skipped = end - rule.topk_at(int(position[0]) + 1) * rule.block
    counts = Counter(sparse_heads=heads * queries, guarded_heads=(len(blind) - heads) * queries)
    counts["sparse_queries" if heads else "kept_exact_queries"] = queries
    counts[f"{_phase(request)}_skipped_keys"] = heads * queries * skipped
    return counts


def dropped_mass(shares: torch.Tensor) -> Counter[str]:
    """The histogram of the shares of their softmax that some heads' tails took."""
    shares = shares.flatten().nan_to_num(0)
    buckets = torch.bucketize(shares, shares.new_tensor(MASS_EDGES))
    counts = Counter(MASS_BUCKETS[bucket] for bucket in buckets.tolist())
    counts["dropped_mass"] = int((shares * MASS_UNIT.value).round().long().sum())
    return counts
