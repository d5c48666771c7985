"""The split-KV scheduler: turn a batch's lengths into work lists, on the device.

`work_list.py` defines its jobs, KV splits and items. The host reads no length, so a CUDA graph can
capture the scheduler.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from nsa_kernels.common.counters import TALLY
from nsa_kernels.common.draw_rule import QUERY_BLOCK, SHARE_UNIT
from nsa_kernels.common.kernel_config import KernelConfig
from nsa_kernels.common.launch import launch
from nsa_kernels.common.work_list import (
    ITEM_FIELDS,
    UNBOUNDED,
    WIDTH,
    Item,
    WorkList,
    kv_splits_of,
    split_rate,
    store_items,
)
from nsa_kernels.variants import PROMPT_END_LEN

from .prefixes import NO_PREFIXES, Prefixes, write_shared_items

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
    selects_from: int = 0  # `plan` fills these two in, from the `Routing`
    prompts_from: int = 0


class ScheduleRequest(NamedTuple):
    """The host's request for one launch's work list."""

    params: SplitParams
    max_jobs: int
    target: int  # the items to aim for. With 1, no job is split


class _Request(NamedTuple):
    """What every launch knows of one request. The fields may be vectors over requests."""

    query_start: tl.tensor
    query_len: tl.tensor
    seq_len: tl.tensor
    is_decode: tl.tensor
    force_exact: tl.tensor
    sharing: tl.tensor  # how many of its queries would select, but for a prefix that it shares
    selecting: tl.tensor  # how many of its last queries select, if it is generating
    query_blocks: tl.tensor  # or else how many of its last query blocks do


class _Workload(NamedTuple):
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
def _request(batch: Batch, request: tl.tensor, sizes: tl.tuple, PARAMS: tl.constexpr) -> _Request:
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
    return _Request(
        start, query_len, seq_len, is_decode, force_exact, sharing, selecting, query_blocks
    )


@triton.jit
def _workload(batch: Batch, request: tl.tensor, sizes: tl.tuple, PARAMS: tl.constexpr) -> _Workload:
    """Size a request's work."""
    start, query_len, seq_len, _, _, _, selecting, query_blocks = _request(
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
    return _Workload(start, query_len, seq_len, list_rows, lists, jobs, tiles, first_key)


@triton.jit
def tally_of(work: WorkList) -> tl.tensor:
    """Point to the whole step's `TALLY`, which only the work list of `DRAWING_QUERIES` has."""
    return (work.counts + 2).to(tl.pointer_type(tl.int64))


@triton.jit
def _write_tally(tally: tl.tensor, batch: Batch, sizes: tl.tuple, PARAMS: tl.constexpr) -> None:
    """Sum `TALLY` over the batch. Engines pad with contexts of one token, so those are left out."""
    zero = tl.zeros([WIDTH], tl.int64)
    prompt, short, force_exact, sharing, decode_keys, prefill_keys = (
        zero,
        zero,
        zero,
        zero,
        zero,
        zero,
    )
    for first in range(0, sizes[0], WIDTH):
        each = _request(batch, first + tl.arange(0, WIDTH), sizes, PARAMS)
        queries = tl.where(each.seq_len > 1, each.query_len, 0)
        unfilled = (-queries + END_QUERIES) & (QUERY_BLOCK - 1)  # of the last query block
        in_blocks = tl.maximum(each.query_blocks * QUERY_BLOCK - unfilled, 0)
        exact = tl.where(each.force_exact, 0, queries - each.sharing - each.selecting - in_blocks)
        keys = queries.to(tl.int64) * (2 * each.seq_len - queries + 1) >> 1
        prompt += tl.where(each.is_decode, 0, exact)
        short += tl.where(each.is_decode, exact, 0)
        force_exact += tl.where(each.force_exact, queries, 0)
        sharing += each.sharing
        decode_keys += tl.where(each.is_decode, keys, 0)
        prefill_keys += tl.where(each.is_decode, 0, keys)
    sums = prompt, short, force_exact, sharing, decode_keys, prefill_keys
    for nth in tl.static_range(len(sums)):
        tl.store(tally + nth, tl.sum(sums[nth]))


@triton.jit
def _splits(tiles: tl.tensor, rate: tl.tensor, PARAMS: tl.constexpr) -> tl.tensor:
    """A job's KV splits. The draw's tiles are long, so it takes the fewest that are as short."""
    kv_splits = kv_splits_of(tiles, rate)
    if PARAMS.takes == DRAWING_QUERIES:
        tiles = tl.maximum(tiles, 1)
        kv_splits = tl.cdiv(tiles, tl.cdiv(tiles, kv_splits))
    return kv_splits


@triton.jit
def _write_items(
    work: WorkList, batch: Batch, sizes: tl.tuple, target: float, PARAMS: tl.constexpr
) -> None:
    """Write one request's items. A job gets its share of `target` KV splits, rounded down, or one.

    So the jobs that are split have at most `target` KV splits in all, and number at most half of
    that. The capacity of every work list, and of the workspace for partial results, rests on this.
    """
    request, requests = tl.program_id(0), sizes[0]
    offsets = tl.arange(0, WIDTH)
    LISTED_FROM: tl.constexpr = (
        1 if PARAMS.takes == DRAWING_QUERIES else 2
    )  # KV splits, for `merge_items`

    load = tl.zeros([WIDTH], tl.float32)
    for first in range(0, requests, WIDTH):
        other = _workload(batch, first + offsets, sizes, PARAMS)
        load += other.jobs.to(tl.float32) * other.tiles
    rate = (
        split_rate(target, load, 1) if PARAMS.takes == DRAWING_QUERIES else split_rate(target, load)
    )

    # Prefix sums over the earlier requests give this one's place in each table.
    first_item, first_partial, first_merge, first_list = 0, 0, 0, 0
    for first in range(0, request, WIDTH):
        other = _workload(batch, first + offsets, sizes, PARAMS)
        before = first + offsets < request
        other_jobs, other_splits = (
            tl.where(before, other.jobs, 0),
            _splits(other.tiles, rate, PARAMS),
        )
        is_split, is_listed = other_splits > 1, other_splits >= LISTED_FROM
        first_item += tl.sum(other_jobs * other_splits)
        first_partial += tl.sum(tl.where(is_split, other_jobs * other_splits, 0))
        first_merge += tl.sum(tl.where(is_listed | (other.first_key > 0), other_jobs, 0))
        first_list += tl.sum(tl.where(before, other.lists, 0))

    own = _workload(batch, request, sizes, PARAMS)
    kv_splits = _splits(own.tiles, rate, PARAMS)
    rows, jobs_per_list = own.query_len * PARAMS.group, tl.cdiv(own.list_rows, PARAMS.rows)
    for first in range(0, own.jobs * kv_splits, WIDTH):
        index = first + offsets
        valid, kv_split = index < own.jobs * kv_splits, index % kv_splits
        job = own.jobs - 1 - index // kv_splits  # longest first: the last queries see most keys
        query_block, offset = job // jobs_per_list, job % jobs_per_list * PARAMS.rows
        nth = query_block - (tl.cdiv(rows, own.list_rows) - own.lists)
        list_index = tl.where(nth >= 0, first_list + nth, -1)
        if PARAMS.takes == DRAWING_QUERIES:
            list_index = first_merge + job
        in_query_block = tl.minimum(rows - query_block * own.list_rows, own.list_rows)
        item = Item(
            request,
            own.query_start,
            own.query_len,
            own.seq_len,
            query_block * own.list_rows + offset,
            tl.minimum(in_query_block - offset, PARAMS.rows),
            kv_split,
            kv_splits,
            first_partial + index,
            list_index,
            own.first_key,
        )
        store_items(work.items, first_item + index, item, valid)
        valid &= kv_split == 0
        if PARAMS.takes == DRAWING_BLOCKS:
            store_items(work.merge_items, list_index, item, valid & (offset == 0) & (nth >= 0))
        else:
            valid &= (kv_splits >= LISTED_FROM) | (own.first_key > 0)
            store_items(work.merge_items, first_merge + job, item, valid)

    if request == requests:
        tl.store(work.counts, first_item + own.jobs)
        tl.store(work.counts + 1, first_list if PARAMS.takes == DRAWING_BLOCKS else first_merge)
        if PARAMS.takes == DRAWING_QUERIES:
            _write_tally(tally_of(work), batch, sizes, PARAMS)


@triton.jit
def _write_list(
    work: WorkList,
    batch: Batch,
    prefixes: Prefixes,
    sizes: tl.tuple,
    target: float,
    PARAMS: tl.constexpr,
) -> None:
    if PARAMS.takes == SHARED_PREFIXES:
        write_shared_items(work, prefixes, batch, sizes[0], target, PARAMS)
    else:
        _write_items(work, batch, sizes, target, PARAMS)


@triton.constexpr_function
def _nth(all_params: tuple[SplitParams, ...], index: int) -> SplitParams:
    return SplitParams(*all_params[index])  # the interpreter of Triton 3.6 passes plain tuples


@triton.jit(do_not_specialize=["requests", "tokens", "short_len", "max_decode_len"])
def plan_kernel(
    work_lists: tl.tuple,
    targets: tl.tuple,
    batch: Batch,
    prefixes: Prefixes,
    requests: int,
    tokens: int,
    short_len: int,
    max_decode_len: int,
    ALL_PARAMS: tl.constexpr,
) -> None:
    """One program writes one request's items for one launch, after those of the earlier requests.

    Every program derives the same KV split size from the whole batch, so none waits for another.
    """
    for nth in tl.static_range(len(work_lists)):
        if tl.program_id(1) == nth:
            sizes = (requests, tokens, short_len, max_decode_len)
            _write_list(
                work_lists[nth], batch, prefixes, sizes, targets[nth], _nth(ALL_PARAMS, nth)
            )


def _allocate(request: ScheduleRequest, routing: Routing) -> WorkList:
    params, max_jobs, target = request
    draws = params.takes in (DRAWING_QUERIES.value, DRAWING_BLOCKS.value)
    shares = params.takes == SHORT_RUNS.value and routing.prefixes is not NO_PREFIXES
    merge_items = max_jobs if draws or shares else min(max_jobs, target // 2)
    counts = 2 + 2 * len(TALLY) if params.takes == DRAWING_QUERIES.value else 2
    shapes = (max_jobs + target, ITEM_FIELDS.value), (merge_items, ITEM_FIELDS.value), (counts,)
    return WorkList(*(routing.seq_lens.new_empty(shape, dtype=torch.int32) for shape in shapes))


def plan(
    routing: Routing, requests: Sequence[ScheduleRequest], config: KernelConfig
) -> tuple[WorkList, ...]:
    """Build one work list for each request, with no device-to-host copy."""
    flags = routing.is_decode, routing.force_exact, routing.first_pages, routing.prefixes.own_from
    batch = Batch(routing.query_start, routing.seq_lens, *flags)
    work_lists = tuple(_allocate(each, routing) for each in requests)
    targets = tuple(float(each.target) for each in requests)  # an int would specialise
    thresholds = routing.selects_from, routing.prompts_from
    all_params = tuple(SplitParams(*each.params[:-2], *thresholds) for each in requests)
    sizes = len(routing.seq_lens), routing.tokens, routing.short_len, routing.max_decode_len
    arguments = work_lists, targets, batch, routing.prefixes, *sizes, all_params
    launch(plan_kernel, (sizes[0] + 1, len(work_lists)), config, *arguments)
    return work_lists
