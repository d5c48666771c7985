"""What the PyTorch path adds to the counters of `nsa_kernels.common.counters`."""

from collections import Counter

import torch

from nsa_kernels.common.block_indices import TopK
from nsa_kernels.common.counters import MASS_BUCKETS, MASS_EDGES, MASS_UNIT
from nsa_kernels.common.draw_rule import TEAM

from .request import Request


def _phase(request: Request) -> str:
    return "decode" if request.generating else "prefill"


def tally(request: Request, selecting: int) -> Counter[str]:
    """The request's queries that cannot select, and the keys that all its queries see."""
    queries = len(request.tokens) if request.length > 1 else 0  # or else it may be padding
    reason = "spared" if request.spared else "short" if request.generating else "prompt"
    keys = sum(range(request.length - queries + 1, request.length + 1))
    return Counter({f"{reason}_queries": queries - selecting, f"{_phase(request)}_keys": keys})


def query_block(position: torch.Tensor, rule: TopK, blind: torch.Tensor) -> Counter[str]:
    """The counts of the prompt tokens at those positions, whose `blind` KV heads are exact."""
    queries, heads, end = len(position), int((~blind).sum()), int(position[-1]) + 1
    skipped = end + -end % rule.block - rule.topk_at(int(position[0]) + 1) * rule.block
    counts = Counter(sparse_heads=heads * queries, guarded_heads=(len(blind) - heads) * queries)
    counts["sparse_queries" if heads else "kept_exact_queries"] = queries
    counts["prefill_skipped_keys"] = heads * queries * skipped
    return counts


def draws(times: torch.Tensor, dropped: torch.Tensor) -> Counter[str]:
    """The counts of one generating query, from the results of `attend_to_draws`."""
    shares, of_teams = dropped.flatten().nan_to_num(0), times[:, :: TEAM.value]
    buckets = torch.bucketize(shares, shares.new_tensor(MASS_EDGES))
    counts = Counter(MASS_BUCKETS[bucket] for bucket in buckets.tolist())
    counts["dropped_mass"] = int((shares * MASS_UNIT.value).round().long().sum())
    counts["decode_skipped_keys"] = int((of_teams == 0).sum()) // of_teams.shape[1]
    return counts + Counter(sparse_queries=1, sparse_heads=len(times))
