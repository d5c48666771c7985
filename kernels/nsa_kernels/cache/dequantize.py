"""Copy the fp8 contexts of long runs of queries into a 16-bit cache, for one call.

Every fp8 number is exact in float16 and in bfloat16, so the *copy* keeps the cache's scales and
loses nothing. Its pages hold one context after another, for as many requests as fit.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from nsa_kernels.common.addressing import Context, cache_pointers, load_tile, pages_of, store_tile
from nsa_kernels.common.kernel_config import KernelConfig
from nsa_kernels.common.launch import launch
from nsa_kernels.common.work_list import WIDTH

PAGE = tl.constexpr(64)  # the tokens in a page of the copy

_ELEMENTS_PER_TILE = 8192
_ROW_ALIGNMENT = 16  # Triton compiles again for a stride that is no multiple of this


class Placement(NamedTuple):
    """Where the requests' contexts lie in the copy."""

    first_pages: torch.Tensor  # [requests] int32: -1 for a request that is not copied
    block_table: torch.Tensor  # [requests, pages] int32: only the copied requests' rows are set


@triton.jit
def _pages_wanted(
    query_start: tl.tensor,
    seq_lens: tl.tensor,
    request: tl.tensor,
    valid: tl.tensor,
    limits: tl.tuple,
) -> tl.tensor:
    """The pages of a request's context if it is worth copying and could fit, or else 0."""
    min_queries, max_pages = limits
    end = tl.load(query_start + request + 1, valid, other=0)
    queries = end - tl.load(query_start + request, valid, other=0)
    pages = tl.cdiv(tl.load(seq_lens + request, valid, other=0), PAGE)
    return tl.where((queries >= min_queries) & (pages <= max_pages), pages, 0)


@triton.jit(do_not_specialize=["table_stride", "min_queries", "max_pages", "capacity"])
def place_kernel(
    placement: Placement,
    query_start: tl.tensor,
    seq_lens: tl.tensor,
    table_stride: int,
    min_queries: int,
    max_pages: int,
    capacity: int,
) -> None:
    """One program places one request's context, after those of the earlier requests."""
    request, offsets, limits = tl.program_id(0), tl.arange(0, WIDTH), (min_queries, max_pages)
    first_page = 0
    for first in range(0, request, WIDTH):
        other = first + offsets
        first_page += tl.sum(_pages_wanted(query_start, seq_lens, other, other < request, limits))

    pages = _pages_wanted(query_start, seq_lens, request, request >= 0, limits)
    pages = tl.where(first_page + pages <= capacity, pages, 0)
    tl.store(placement.first_pages + request, tl.where(pages > 0, first_page, -1))
    row = placement.block_table + request.to(tl.int64) * table_stride
    for first in range(0, pages, WIDTH):
        page = first + offsets
        tl.store(row + page, first_page + page, page < pages)


@triton.jit
def _last_placed(first_pages: tl.tensor, requests: int, page: tl.tensor) -> tl.tensor:
    """The last request that starts at or before a page of the copy, or -1."""
    found = tl.full([WIDTH], -1, tl.int32)
    for first in range(0, requests, WIDTH):
        request = first + tl.arange(0, WIDTH)
        first_page = tl.load(first_pages + request, request < requests, other=-1)
        found = tl.where((first_page >= 0) & (first_page <= page), request, found)
    return tl.max(found)


@triton.jit(do_not_specialize=["requests"])
def dequantize_kernel(
    copy: Context,
    context: Context,
    first_pages: tl.tensor,
    seq_lens: tl.tensor,
    requests: int,
    TOKENS: tl.constexpr,
) -> None:
    """One program fills `TOKENS` tokens of one head of the copy, if a context reaches them."""
    slot, head = tl.program_id(0) * TOKENS, tl.program_id(1)
    request = _last_placed(first_pages, requests, slot // PAGE)
    if request < 0:
        return
    first_key, seq_len = slot - tl.load(first_pages + request) * PAGE, tl.load(seq_lens + request)
    if first_key >= seq_len:
        return

    key = first_key + tl.arange(0, TOKENS)
    valid, token = key < seq_len, key % context.k.page_size
    page = tl.load(pages_of(context, request) + key // context.k.page_size, valid, other=0)[:, None]
    k = load_tile(cache_pointers(context.k, page, token, head), valid, context.k)
    v = load_tile(cache_pointers(context.v, page, token, head), valid, context.v)
    page, token = slot // PAGE, slot % PAGE + tl.arange(0, TOKENS)
    store_tile(cache_pointers(copy.k, page, token, head), k.to(tl.float16), valid, copy.k)
    store_tile(cache_pointers(copy.v, page, token, head), v.to(tl.float16), valid, copy.v)


def place(
    query_start: torch.Tensor,
    seq_lens: torch.Tensor,
    min_queries: int,
    max_pages: int,
    capacity: int,
    config: KernelConfig,
) -> Placement:
    """Share out `capacity` pages among the requests that have at least `min_queries` queries.

    A context of more than `max_pages` is passed over. Otherwise the first that does not fit is left
    out, with all after it.
    """
    requests, width = len(seq_lens), triton.cdiv(max_pages, _ROW_ALIGNMENT) * _ROW_ALIGNMENT
    placement = Placement(
        *(seq_lens.new_empty(shape, dtype=torch.int32) for shape in (requests, (requests, width)))
    )
    limits = width, min_queries, max_pages, capacity
    launch(place_kernel, (requests,), config, placement, query_start, seq_lens, *limits)
    return placement


def dequantize(
    copy: Context,
    context: Context,
    placement: Placement,
    seq_lens: torch.Tensor,
    config: KernelConfig,
) -> None:
    """Fill the copy with the contexts that have a place in it."""
    widest = max(context.k.padded_dim.value, context.v.padded_dim.value)
    tokens = min(_ELEMENTS_PER_TILE // widest, PAGE.value)
    grid = len(copy.k.base) * PAGE.value // tokens, context.k.heads.value
    arguments = copy, context, placement.first_pages, seq_lens, len(seq_lens)
    launch(dequantize_kernel, grid, config, *arguments, tokens)
