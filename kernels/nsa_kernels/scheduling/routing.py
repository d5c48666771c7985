"""Which launch takes each query of a step, and how much work a request then is for that launch."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from nsa_kernels.common.draw_rule import QUERY_BLOCK, SHARE_UNIT
from nsa_kernels.common.work_list import UNBOUNDED
from nsa_kernels.variants import PROMPT_END_LEN

from .prefixes import NO_PREFIXES, Prefixes

_UNBOUNDED = tl.constexpr(UNBOUNDED)

# What a launch *takes*. Each query of a step is in one of the first five.
LONG_RUNS = tl.constexpr(0)  # the runs of queries that are too long for a tile of decode
COPIED_RUNS = tl.constexpr(1)  # those of them whose fp8 context has a 16-bit copy
SHORT_RUNS = tl.constexpr(2)  # the other runs
CHUNK_ENDS = tl.constexpr(3)  # the last queries of a chunk whose other queries draw
DRAWING_QUERIES = tl.constexpr(4)  # the generating queries that draw
DRAWING_BLOCKS = tl.constexpr(5)  # the query blocks of long runs that draw, one job each
SHARED_PREFIXES = tl.constexpr(6)  # the short runs again, together on the prefixes that they share

END_QUERIES = tl.constexpr(PROMPT_END_LEN)


class Batch(NamedTuple):
    query_start: tl.tensor  # [requests + 1], also known as cu_seqlens_q
    seq_lens: tl.tensor  # [requests]
    is_decode: tl.tensor  # [requests] bool: whether past its prompt; or None if all are
    force_exact: tl.tensor  # [requests] bool: whether none of its queries may select; or None
    first_pages: tl.tensor = None  # as in `Placement`
    own_from: tl.tensor = None  # as in `Prefixes`


class Routing(NamedTuple):
    """A step's lengths, and all that decides which launch takes each query."""

    query_start: torch.Tensor
    seq_lens: torch.Tensor
    tokens: int  # the rows of q, padding included
    short_len: int = 0  # the most queries of a short run
    prefixes: Prefixes = NO_PREFIXES
    first_pages: torch.Tensor | None = None  # as in `Placement`
    selects_from: int = 0  # the shortest context at which a generating query draws, or 0 for none
    prompts_from: int = 0  # the same for the first query of a query block of prompt tokens
    max_decode_len: int = 0  # a request with more queries than this is in its prompt
    is_decode: torch.Tensor | None = None  # as in `Batch`, like the next
    force_exact: torch.Tensor | None = None


class SplitParams(NamedTuple):
    """How one launch cuts requests into jobs and KV splits."""

    takes: int
    group: int  # query heads per KV head
    rows: int  # of a job
    keys: int  # of a tile
    reach: int  # the most keys that one exact job can see
    budget: int = 0  # about the keys that a query block of prompt tokens reads, if it draws
    share: int = 0  # or this many in `SHARE_UNIT` of its context, if those are more
    query_block: int = 0  # queries per list if every query has block indices, or else 0
    fills_waves: bool = False  # whether to split as in `kv_splits.py`, or only to reach the target
    selects_from: int = 0  # `plan` fills these two in, from the `Routing`
    prompts_from: int = 0


class Request(NamedTuple):
    """What every launch knows of one request. The fields may be vectors over requests."""

    query_start: tl.tensor
    query_len: tl.tensor
    seq_len: tl.tensor
    is_decode: tl.tensor
    force_exact: tl.tensor
    sharing: tl.tensor  # how many of its queries would select, but for a prefix that it shares
    selecting: tl.tensor  # how many of its last queries select, if it is generating
    query_blocks: tl.tensor  # or else how many of its last query blocks do


class Workload(NamedTuple):
    """One request's work in one launch. The fields may be vectors over requests."""

    query_start: tl.tensor
    query_len: tl.tensor
    seq_len: tl.tensor
    list_rows: tl.tensor  # the rows of one query block (all, if dense). No job spans two of those
    lists: tl.tensor  # how many of its query blocks, the last ones, have block indices
    jobs: tl.tensor
    tiles: tl.tensor  # of its longest job
    first_key: tl.tensor  # as in `Item`


@triton.jit
def load_request(
    batch: Batch, request: tl.tensor, sizes: tl.tuple, PARAMS: tl.constexpr
) -> Request:
    """Read a request. Padding tokens count as one more request, which has no keys."""
    requests, tokens, _, max_decode_len = sizes
    real = request < requests
    start = tl.load(batch.query_start + request, request <= requests, other=tokens)
    query_len = tl.load(batch.query_start + request + 1, real, other=tokens) - start
    seq_len = tl.load(batch.seq_lens + request, real, other=0)

    sharing, selecting, query_blocks = query_len * 0, query_len * 0, query_len * 0
    is_decode, force_exact = query_len <= max_decode_len, query_len < 0
    if PARAMS.selects_from > 0:
        if batch.is_decode is not None:
            is_decode &= tl.load(batch.is_decode + request, real, other=0) != 0
        long_enough = tl.maximum(seq_len - PARAMS.selects_from + 1, 0)
        selecting = tl.where(is_decode, tl.minimum(long_enough, query_len), 0)
        if PARAMS.prompts_from > 0:
            too_early = PARAMS.prompts_from - 1 - (seq_len - query_len)  # of its first queries
            before_end = tl.where(is_decode, 0, tl.maximum(query_len - END_QUERIES, 0))
            early = tl.minimum(tl.maximum(too_early, 0), before_end)
            query_blocks = tl.cdiv(before_end, QUERY_BLOCK)
            query_blocks -= tl.cdiv(early, QUERY_BLOCK)
        if batch.force_exact is not None:
            force_exact = tl.load(batch.force_exact + request, real, other=0) != 0
            selecting = tl.where(force_exact, 0, selecting)
            query_blocks = tl.where(force_exact, 0, query_blocks)
        if batch.own_from is not None:
            sharing = tl.where(tl.load(batch.own_from + request, real, other=0) > 0, selecting, 0)
            selecting -= sharing
    return Request(
        start, query_len, seq_len, is_decode, force_exact, sharing, selecting, query_blocks
    )


@triton.jit
def workload_of(
    batch: Batch, request: tl.tensor, sizes: tl.tuple, PARAMS: tl.constexpr
) -> Workload:
    """Size a request's work."""
    start, query_len, seq_len, _, _, _, selecting, query_blocks = load_request(
        batch, request, sizes, PARAMS
    )
    # A launch that takes only some of a request's queries sees them as the whole request.
    if PARAMS.takes == DRAWING_QUERIES or PARAMS.takes == CHUNK_ENDS:
        last = selecting if PARAMS.takes == DRAWING_QUERIES else END_QUERIES
        start, query_len = start + query_len - last, query_len * 0 + last
    elif PARAMS.selects_from > 0:
        last = tl.where(query_blocks > 0, END_QUERIES, selecting)
        query_len, seq_len = query_len - last, seq_len - last

    real, short_len = request < sizes[0], sizes[2]
    if PARAMS.takes == DRAWING_QUERIES:
        taken, keys = selecting > 0, seq_len
    elif PARAMS.takes == CHUNK_ENDS or PARAMS.takes == DRAWING_BLOCKS:
        taken, keys = query_blocks > 0, seq_len
    else:
        short = (tl.where(real, query_len, _UNBOUNDED) <= short_len) & (query_blocks == 0)
        taken = short if PARAMS.takes == SHORT_RUNS else ~short
        if batch.first_pages is not None and PARAMS.takes != SHORT_RUNS:
            copied = tl.load(batch.first_pages + request, real, other=-1) >= 0
            taken &= copied if PARAMS.takes == COPIED_RUNS else ~copied
        budget = tl.maximum(seq_len // SHARE_UNIT * PARAMS.share, PARAMS.budget)
        keys = tl.where(query_blocks > 0, budget, tl.minimum(seq_len, PARAMS.reach))

    if PARAMS.query_block > 0:
        query_block = PARAMS.query_block
        lists = tl.where(taken & (seq_len > 0), tl.cdiv(query_len, PARAMS.query_block), 0)
    elif PARAMS.takes == LONG_RUNS or PARAMS.takes == DRAWING_BLOCKS:
        query_block = tl.where(query_blocks > 0, QUERY_BLOCK, tl.maximum(query_len, 1))
        lists = query_blocks
    elif PARAMS.takes == DRAWING_QUERIES:  # a job has whole queries, or a part of one
        query_block, lists = query_len * 0 + max(PARAMS.rows // PARAMS.group, 1), query_len * 0
    else:
        query_block, lists = tl.maximum(query_len, 1), query_len * 0
    jobs = query_len // query_block * tl.cdiv(query_block * PARAMS.group, PARAMS.rows)
    tail_jobs = tl.cdiv(query_len % query_block * PARAMS.group, PARAMS.rows)
    jobs = tl.where(taken, jobs + tail_jobs, 0)
    first_key = query_len * 0
    if batch.own_from is not None:
        first_key = tl.load(batch.own_from + request, real, other=0)
    list_rows, tiles = query_block * PARAMS.group, tl.cdiv(keys - first_key, PARAMS.keys)
    return Workload(start, query_len, seq_len, list_rows, lists, jobs, tiles, first_key)
