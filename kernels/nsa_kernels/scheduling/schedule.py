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
from nsa_kernels.common.draw_rule import QUERY_BLOCK
from nsa_kernels.common.kernel_config import KernelConfig
from nsa_kernels.common.launch import launch
from nsa_kernels.common.work_list import ITEM_FIELDS, WIDTH, Item, WorkList, store_items

from .kv_splits import Rates, Target, cut_of, cuts_of, find_rates, target_of
from .prefixes import NO_PREFIXES, Prefixes, write_shared_items
from .routing import (
    DRAWING_BLOCKS,
    DRAWING_QUERIES,
    END_QUERIES,
    SHARED_PREFIXES,
    SHORT_RUNS,
    Batch,
    Routing,
    SplitParams,
    Workload,
    load_request,
    workload_of,
)


class ScheduleRequest(NamedTuple):
    """The host's request for one launch's work list."""

    params: SplitParams
    max_jobs: int
    target: int  # the items of one wave. With 1, no job is split

    @property
    def aim(self) -> Target:
        return target_of(self.target, self.max_jobs, self.params.fills_waves)

    @property
    def max_items(self) -> int:
        """Beyond one item for each job, the body has a wave at most, and a tail has two."""
        return self.max_jobs + self.target * (3 if self.aim.least_kept else 1)

    @property
    def max_partials(self) -> int:
        """The most items that the split jobs have. Those jobs number at most half of that.

        Rounding up less than doubles a share.
        """
        return min(self.max_items, 4 * self.target) if self.aim.least_kept else self.target


class _Places(NamedTuple):
    """Where the next job's entries go, in each table."""

    item: tl.tensor
    partial: tl.tensor
    merge_item: tl.tensor


@triton.jit
def tally_of(work: WorkList) -> tl.tensor:
    """Point to the whole step's `TALLY`, which only the work list of `DRAWING_QUERIES` has."""
    return (work.counts + 2).to(tl.pointer_type(tl.int64))


@triton.jit
def _write_tally(tally: tl.tensor, batch: Batch, sizes: tl.tuple, PARAMS: tl.constexpr) -> None:
    """Sum `TALLY` over the batch. Engines pad with contexts of one token, so those are left out."""
    zero = tl.zeros([WIDTH], tl.int64)
    prompt, short, force_exact, sharing, decode_keys, prefill_keys = (zero,) * 6
    for first in range(0, sizes[0], WIDTH):
        each = load_request(batch, first + tl.arange(0, WIDTH), sizes, PARAMS)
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
def _is_merged(work: Workload, kv_splits: tl.tensor, PARAMS: tl.constexpr) -> tl.tensor:
    """Whether a job is listed in `merge_items`."""
    return (kv_splits > 1) | (work.first_key > 0) | (PARAMS.takes == DRAWING_QUERIES)


@triton.jit
def _after(
    places: _Places, work: Workload, jobs: tl.tensor, kv_splits: tl.tensor, PARAMS: tl.constexpr
) -> _Places:
    """The places after that many jobs."""
    return _Places(
        places.item + jobs * kv_splits,
        places.partial + tl.where(kv_splits > 1, jobs * kv_splits, 0),
        places.merge_item + tl.where(_is_merged(work, kv_splits, PARAMS), jobs, 0),
    )


@triton.jit
def _before(
    request: tl.tensor, batch: Batch, sizes: tl.tuple, rates: Rates, PARAMS: tl.constexpr
) -> tuple:
    """Sum over the earlier requests: the places, the lists, and the items without a tail."""
    zero = tl.zeros([WIDTH], tl.int32)
    places, lists, earlier = _Places(zero, zero, zero), zero, 0
    for first in range(0, request, WIDTH):
        other = first + tl.arange(0, WIDTH)
        work = workload_of(batch, tl.where(other < request, other, sizes[0] + 1), sizes, PARAMS)
        cut, items = cuts_of(work, earlier, rates, PARAMS)
        places = _after(places, work, cut.body_jobs, cut.body_splits, PARAMS)
        lists += work.lists
        if PARAMS.fills_waves:
            places = _after(places, work, cut.tail_jobs, cut.tail_splits, PARAMS)
            earlier += tl.sum(items)
    sums = _Places(tl.sum(places.item), tl.sum(places.partial), tl.sum(places.merge_item))
    return sums, tl.sum(lists), earlier


@triton.jit
def _write_jobs(
    work: WorkList,
    own: Workload,
    places: _Places,
    first_list: tl.tensor,
    first_job: tl.tensor,
    jobs: tl.tensor,
    kv_splits: tl.tensor,
    PARAMS: tl.constexpr,
) -> _Places:
    """Write the items of some of a request's jobs, and return the places after them."""
    rows, jobs_per_list = own.query_len * PARAMS.group, tl.cdiv(own.list_rows, PARAMS.rows)
    for first in range(0, jobs * kv_splits, WIDTH):
        index = first + tl.arange(0, WIDTH)
        valid, kv_split = index < jobs * kv_splits, index % kv_splits
        merge_item = places.merge_item + index // kv_splits
        # Longest first: the last queries see the most keys.
        job = own.jobs - 1 - first_job - index // kv_splits
        query_block, offset = job // jobs_per_list, job % jobs_per_list * PARAMS.rows
        nth = query_block - (tl.cdiv(rows, own.list_rows) - own.lists)
        list_index = tl.where(nth >= 0, first_list + nth, -1)
        if PARAMS.takes == DRAWING_QUERIES:
            list_index = merge_item
        in_query_block = tl.minimum(rows - query_block * own.list_rows, own.list_rows)
        item = Item(
            tl.program_id(0),
            own.query_start,
            own.query_len,
            own.seq_len,
            query_block * own.list_rows + offset,
            tl.minimum(in_query_block - offset, PARAMS.rows),
            kv_split,
            kv_splits,
            places.partial + index,
            list_index,
            own.first_key,
        )
        store_items(work.items, places.item + index, item, valid)
        valid &= kv_split == 0
        if PARAMS.takes == DRAWING_BLOCKS:
            store_items(work.merge_items, list_index, item, valid & (offset == 0) & (nth >= 0))
        else:
            valid &= _is_merged(own, kv_splits, PARAMS)
            store_items(work.merge_items, merge_item, item, valid)
    return _after(places, own, jobs, kv_splits, PARAMS)


@triton.jit
def _write_items(
    work: WorkList, batch: Batch, sizes: tl.tuple, target: Target, PARAMS: tl.constexpr
) -> None:
    """Write one request's items. The program after the last request's also writes the counts."""
    request, rates = tl.program_id(0), find_rates(batch, sizes, target, PARAMS)
    places, first_list, earlier = _before(request, batch, sizes, rates, PARAMS)
    own = workload_of(batch, request, sizes, PARAMS)
    body_jobs, body_splits, tail_jobs, tail_splits = cut_of(own, earlier, rates, PARAMS)
    places = _write_jobs(work, own, places, first_list, 0, body_jobs, body_splits, PARAMS)
    if PARAMS.fills_waves:
        places = _write_jobs(
            work, own, places, first_list, body_jobs, tail_jobs, tail_splits, PARAMS
        )
    if request == sizes[0]:
        merge_items = first_list if PARAMS.takes == DRAWING_BLOCKS else places.merge_item
        tl.store(work.counts, places.item)
        tl.store(work.counts + 1, merge_items)
        if PARAMS.takes == DRAWING_QUERIES:
            _write_tally(tally_of(work), batch, sizes, PARAMS)


@triton.jit
def _write_list(
    work: WorkList,
    batch: Batch,
    prefixes: Prefixes,
    sizes: tl.tuple,
    target: Target,
    PARAMS: tl.constexpr,
) -> None:
    if PARAMS.takes == SHARED_PREFIXES:
        write_shared_items(work, prefixes, batch, sizes[0], target.wave, PARAMS)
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
    params, max_jobs, _ = request
    draws = params.takes in (DRAWING_QUERIES.value, DRAWING_BLOCKS.value)
    shares = params.takes == SHORT_RUNS.value and routing.prefixes is not NO_PREFIXES
    merge_items = max_jobs if draws or shares else min(max_jobs, request.max_partials // 2)
    counts = 2 + 2 * len(TALLY) if params.takes == DRAWING_QUERIES.value else 2
    shapes = (request.max_items, ITEM_FIELDS.value), (merge_items, ITEM_FIELDS.value), (counts,)
    return WorkList(*(routing.seq_lens.new_empty(shape, dtype=torch.int32) for shape in shapes))


def plan(
    routing: Routing, requests: Sequence[ScheduleRequest], config: KernelConfig
) -> tuple[WorkList, ...]:
    """Build one work list for each request, with no device-to-host copy."""
    flags = routing.is_decode, routing.force_exact, routing.first_pages, routing.prefixes.own_from
    batch = Batch(routing.query_start, routing.seq_lens, *flags)
    work_lists = tuple(_allocate(each, routing) for each in requests)
    targets = tuple(each.aim for each in requests)
    thresholds = routing.selects_from, routing.prompts_from
    all_params = tuple(SplitParams(*each.params[:-2], *thresholds) for each in requests)
    sizes = len(routing.seq_lens), routing.tokens, routing.short_len, routing.max_decode_len
    arguments = work_lists, targets, batch, routing.prefixes, *sizes, all_params
    launch(plan_kernel, (sizes[0] + 1, len(work_lists)), config, *arguments)
    return work_lists
