"""Turn each query's top-k positions into a block table whose pages are single tokens."""

from typing import Any

import torch
import triton
import triton.language as tl

from nsa_kernels.common.addressing import Context
from nsa_kernels.common.kernel_config import KernelConfig
from nsa_kernels.common.launch import constant, launch
from nsa_kernels.scheduling.tokens import Requests, place_of


@triton.jit(do_not_specialize=["requests"])
def token_slots_kernel(
    slots: tl.tensor,
    indices: tl.tensor,
    indices_stride: int,
    batch: Requests,
    requests: int,
    sparse_count: tl.tensor,
    page_rows: int,
    PAGE: tl.constexpr,
    TOPK: tl.constexpr,
) -> None:
    """One program takes one query. No position can lead it outside that query's context.

    A draft may reuse the list of an earlier query. If that kept every key, so does the draft.
    """
    token, nth = tl.program_id(0), tl.arange(0, triton.next_power_of_2(TOPK))
    table, length = place_of(batch, requests, token)
    listed = nth < tl.minimum(length, TOPK)
    position = tl.load(indices + token.to(tl.int64) * indices_stride + nth, listed, other=0)
    position = tl.minimum(tl.where(position < 0, nth, position), length - 1)
    slot = tl.load(table + position // PAGE, listed, other=0) * page_rows + position % PAGE
    tl.store(slots + token.to(tl.int64) * TOPK + nth, slot, listed)
    if sparse_count is not None:
        if length > TOPK:
            tl.atomic_add(sparse_count, 1, sem="relaxed")


def list_slots(
    slots: torch.Tensor,
    indices: torch.Tensor,
    context: Context,
    batch: Requests,
    sparse_count: torch.Tensor | None,
    config: KernelConfig,
) -> Context:
    """Fill `slots` [tokens, topk], and return the context that has those as its block table."""
    cache, row = context.k, context.k.token_stride.value
    arguments = slots, indices, indices.stride(0), batch, len(batch.seq_lens), sparse_count
    sizes = cache.page_stride // row, cache.page_size.value, slots.shape[1]
    launch(token_slots_kernel, (len(slots),), config, *arguments, *sizes)
    by_token: dict[str, Any] = {"page_stride": row, "page_size": constant(1)}
    k, rest = cache._replace(**by_token), context.rest and context.rest._replace(**by_token)
    return context._replace(k=k, rest=rest, block_table=slots, table_stride=slots.stride(0))
