"""For DSA, where each query is scheduled by itself: find a token's request and its context."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from nsa_kernels.common.kernel_config import KernelConfig
from nsa_kernels.common.launch import launch
from nsa_kernels.common.work_list import WIDTH


class Requests(NamedTuple):
    block_table: tl.tensor
    table_stride: int
    query_start: tl.tensor
    seq_lens: tl.tensor


@triton.jit
def place_of(batch: Requests, requests: int, token: tl.tensor) -> tuple:
    """Point to the pages of the token's request, and count the keys it sees: 0 for padding."""
    ended = tl.zeros([WIDTH], tl.int32)
    for first in range(0, requests, WIDTH):
        request = first + tl.arange(0, WIDTH)
        ended += tl.load(batch.query_start + request + 1, request < requests, token + 1) <= token
    request = tl.sum(ended)
    real = request < requests
    later = tl.load(batch.query_start + request + 1, real, token + 1) - 1 - token
    keys = tl.maximum(tl.load(batch.seq_lens + request, real, 0) - later, 0)
    return batch.block_table + request.to(tl.int64) * batch.table_stride, keys


@triton.jit(do_not_specialize=["requests"])
def token_lengths_kernel(
    starts: tl.tensor, lengths: tl.tensor, batch: Requests, requests: int, TOPK: tl.constexpr
) -> None:
    token = tl.program_id(0)
    tl.store(lengths + token, tl.minimum(place_of(batch, requests, token)[1], TOPK))
    tl.store(starts + token + 1, token + 1)
    if token == 0:
        tl.store(starts, 0)


def as_own_requests(
    batch: Requests, tokens: int, topk: int, config: KernelConfig
) -> tuple[torch.Tensor, torch.Tensor]:
    """`query_start` and `seq_lens` with each token as a request, whose keys are its top-k."""
    starts, lengths = batch.seq_lens.new_empty(tokens + 1), batch.seq_lens.new_empty(tokens)
    arguments = starts, lengths, batch, len(batch.seq_lens), topk
    launch(token_lengths_kernel, (tokens,), config, *arguments)
    return starts, lengths
