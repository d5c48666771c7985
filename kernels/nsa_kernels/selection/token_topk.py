"""The second kernel of DSA's indexer: the exact top-k of the keys' ranks, with no sort.

Of equal scores, the earlier key wins. The best k keys lie in the best k runs, so the kernel first
chooses those runs, and then chooses among their keys.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from nsa_kernels.common.kernel_config import KernelConfig
from nsa_kernels.common.launch import launch
from nsa_kernels.scheduling.tokens import Requests, place_of

from .index_scores import LOWEST_RANK, RUN, Ranks

_MOST_HELD = 16384  # the ranks that stay in registers while the cut-off is sought
_MOST_LISTED = tl.constexpr(4096)  # in one step, so that two counts fit an int32


class _Candidates(NamedTuple):
    ranks: tl.tensor
    runs: tl.tensor  # if not None, the candidates are the members of these runs
    count: tl.tensor


@triton.jit
def _load(candidates: _Candidates, first: tl.tensor, STEP: tl.constexpr) -> tuple:
    """The rank and the index of `STEP` candidates from `first`."""
    index = first + tl.arange(0, STEP)
    valid = index < candidates.count
    if candidates.runs is not None:
        index = tl.load(candidates.runs + index // RUN, valid, other=0) * RUN + index % RUN
    return tl.load(candidates.ranks + index, valid, other=LOWEST_RANK), index


@triton.jit
def _cut_off(candidates: _Candidates, k: tl.tensor, HELD: tl.constexpr) -> tuple:
    """Find the lowest rank to keep, bit by bit, and how many of that very rank to keep."""
    held = _load(candidates, 0, HELD)[0]
    lowest, above, at_least = k * 0 + LOWEST_RANK, k * 0, candidates.count
    bit = k * 0 + 31
    while (bit >= 0) & (at_least > k):
        trial = lowest ^ (1 << bit)
        count = tl.sum((held >= trial).to(tl.int32))
        for first in range(HELD, candidates.count, HELD):
            count += tl.sum((_load(candidates, first, HELD)[0] >= trial).to(tl.int32))
        lowest, at_least = (
            tl.where(count >= k, trial, lowest),
            tl.where(count >= k, count, at_least),
        )
        above, bit = tl.where(count >= k, above, count), bit - 1
    return lowest, k - above


@triton.jit
def _list_best(out: tl.tensor, candidates: _Candidates, k: tl.tensor, HELD: tl.constexpr) -> None:
    """Write the indices of the best `k` candidates, in their order."""
    lowest, ties = _cut_off(candidates, k, HELD)
    STEP: tl.constexpr = min(HELD, _MOST_LISTED)
    better, tied = k * 0, k * 0
    for first in range(0, candidates.count, STEP):
        rank, index = _load(candidates, first, STEP)
        is_tied = (rank == lowest) & (first + tl.arange(0, STEP) < candidates.count)
        flags = (rank > lowest).to(tl.int32) + (is_tied.to(tl.int32) << 16)
        earlier = tl.cumsum(flags, 0) - flags
        earlier_ties = tied + (earlier >> 16)
        place = better + (earlier & 0xFFFF) + tl.minimum(earlier_ties, ties)
        tl.store(out + place, index, (rank > lowest) | (is_tied & (earlier_ties < ties)))
        total = tl.sum(flags)
        better, tied = better + (total & 0xFFFF), tied + (total >> 16)


@triton.jit(do_not_specialize=["requests", "first_token"])
def token_topk_kernel(
    indices: tl.tensor,
    indices_stride: int,
    ranks: Ranks,
    batch: Requests,
    requests: int,
    first_token: int,
    TOPK: tl.constexpr,
    HELD: tl.constexpr,
) -> None:
    """One program lists one query's keys by rising position, and pads the list with -1."""
    row, token = tl.program_id(0).to(tl.int64), first_token + tl.program_id(0)
    length, out = place_of(batch, requests, token)[1], indices + token.to(tl.int64) * indices_stride
    if length <= TOPK:
        key = tl.arange(0, triton.next_power_of_2(TOPK))
        tl.store(out + key, tl.where(key < length, key, -1), key < TOPK)
    else:
        runs, best_runs = tl.cdiv(length, RUN), ranks.best_runs + row * TOPK
        of_runs = _Candidates(ranks.of_runs + row * (ranks.width // RUN), None, runs)
        _list_best(best_runs, of_runs, tl.minimum(runs, TOPK), HELD)
        tl.debug_barrier()
        members = _Candidates(
            ranks.of_keys + row * ranks.width, best_runs, tl.minimum(length, TOPK * RUN)
        )
        _list_best(out, members, length * 0 + TOPK, HELD)


def take_topk(
    indices: torch.Tensor, ranks: Ranks, batch: Requests, tokens: range, config: KernelConfig
) -> None:
    topk = indices.shape[1]
    arguments = indices, indices.stride(0), ranks, batch, len(batch.seq_lens), tokens.start
    held = min(triton.next_power_of_2(topk * RUN.value), _MOST_HELD)
    launch(token_topk_kernel, (len(tokens),), config, *arguments, topk, held)
