"""The reduction of split-KV: merge a job's partial results, weighted by their log-sum-exps."""

from typing import NamedTuple

import triton
import triton.language as tl

from nsa_kernels.common.addressing import Context, load_tile, row_pointers
from nsa_kernels.common.counters import count_dropped_mass
from nsa_kernels.common.kernel_config import KernelConfig
from nsa_kernels.common.launch import launch
from nsa_kernels.common.softmax import MIN_LOGIT, Softmax, softmax_init
from nsa_kernels.common.work_list import UNBOUNDED, Item, WorkList, item_rows, load_item
from nsa_kernels.scheduling.prefixes import LEVELS, load_segment

from .output import Output, row_number, store_output

_ELEMENTS_PER_STEP = 8192
_WIDE = 512  # a row of this many elements is enough for a program to load
_MOST_PROGRAMS = 2048  # even those with no work take time to start
_SPLITS_PER_STEP = tl.constexpr(64)


class Partials(NamedTuple):
    """The float32 workspace for the output and log-sum-exp of each KV split."""

    results: tl.tensor  # [partials * kv_heads, rows, padded_dim]; None if `Output.rows` is None
    lse: tl.tensor  # [partials * kv_heads, rows]
    dropped: tl.tensor = None  # the same shape: the split's dropped mass, with `Output.counters`


class SharedPartials(NamedTuple):
    """The `Partials` of the shared prefixes, and where each request finds its rows in them."""

    results: tl.tensor = None
    lse: tl.tensor = None
    segments: tl.tensor = None  # as in `Prefixes`
    job_rows: tl.constexpr = tl.constexpr(0)


NOTHING_SHARED = SharedPartials()


@triton.jit
def store_partial(
    partials: Partials,
    index: tl.tensor,
    result: tl.tensor,
    row_lse: tl.tensor,
    valid: tl.tensor,
    dropped: tl.tensor = None,
) -> None:
    ROWS: tl.constexpr = result.shape[0]
    DIM: tl.constexpr = result.shape[1]
    row = index * ROWS + tl.arange(0, ROWS)
    if partials.results is not None:
        tl.store(partials.results + row[:, None] * DIM + tl.arange(0, DIM), result, valid[:, None])
    tl.store(partials.lse + row, row_lse, valid)
    if partials.dropped is not None:
        tl.store(partials.dropped + row, dropped, valid)


@triton.jit
def _add_partials(
    state: Softmax,
    partials: Partials,
    first_row: tl.tensor,
    stride: tl.constexpr,
    kv_splits: tl.tensor,
    valid: tl.tensor,
    AT_ONCE: tl.constexpr,
) -> Softmax:
    """Add each row's `kv_splits` results, which lie `stride` apart from `first_row` [rows]."""
    DIM: tl.constexpr = state.acc.shape[1]
    row_max, row_sum, acc = state
    for first in range(0, kv_splits, AT_ONCE):
        kv_split = first + tl.arange(0, AT_ONCE)[:, None]
        row = first_row[None, :] + kv_split * stride
        present = (kv_split < kv_splits) & valid[None, :]  # [AT_ONCE, rows]
        row_lse = tl.load(partials.lse + row, present, other=MIN_LOGIT)
        result = 0.0
        if partials.results is not None:
            pointers = partials.results + row[:, :, None] * DIM + tl.arange(0, DIM)
            result = tl.load(pointers, present[:, :, None], other=0.0)

        new_max = tl.maximum(row_max, tl.max(row_lse, 0))
        weight, rescale = tl.exp2(row_lse - new_max[None, :]), tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(weight, 0)
        acc = acc * rescale[:, None] + tl.sum(weight[:, :, None] * result, 0)
        row_max = new_max
    return Softmax(row_max, row_sum, acc)


@triton.jit
def _dropped_mass(
    partials: Partials,
    first_row: tl.tensor,
    stride: tl.constexpr,
    kv_splits: tl.tensor,
    merged_lse: tl.tensor,
    valid: tl.tensor,
) -> tl.tensor:
    """The KV splits' dropped mass, each weighted by its share of the softmax."""
    dropped = tl.zeros(merged_lse.shape, tl.float32)
    for first in range(0, kv_splits, _SPLITS_PER_STEP):
        kv_split = first + tl.arange(0, _SPLITS_PER_STEP)[:, None]
        row, present = first_row + kv_split * stride, (kv_split < kv_splits) & valid
        share = tl.exp2(tl.load(partials.lse + row, present, other=MIN_LOGIT) - merged_lse)
        dropped += tl.sum(share * tl.load(partials.dropped + row, present, other=0.0), 0)
    return dropped


@triton.jit
def _stored_result(out: Output, context: Context, token: tl.tensor, head: tl.tensor) -> Softmax:
    """Read back what a job with one KV split has stored, as a softmax to add to."""
    result = load_tile(row_pointers(out.rows, token, head, context.v.padded_dim), None, context.v)
    row_lse = tl.load(out.lse + row_number(context, token, head))
    return Softmax(row_lse, tl.full(row_lse.shape, 1.0, tl.float32), result.to(tl.float32))


@triton.jit
def _merge_rows(
    out: Output,
    partials: Partials,
    shared: SharedPartials,
    context: Context,
    item: Item,
    JOB_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    KV_SPLITS: tl.constexpr,
) -> None:
    """Take the job's own results, and then those for each segment of its shared prefix.

    The order is fixed, so the result is the same on every run.
    """
    HEADS: tl.constexpr = context.v.heads
    kv_head, first_row = tl.program_id(1), tl.program_id(2) * ROWS
    job_row = first_row + tl.arange(0, ROWS)
    valid = job_row < item.rows
    token, head, _ = item_rows(item, job_row, kv_head, context.group)
    at = (item.partial * HEADS + kv_head) * JOB_ROWS + job_row
    stride: tl.constexpr = HEADS * JOB_ROWS
    state = softmax_init(ROWS, context.v.padded_dim)
    if shared.segments is not None and item.kv_splits == 1:
        state = _stored_result(out, context, token, head)
    else:
        state = _add_partials(state, partials, at, stride, item.kv_splits, valid, KV_SPLITS)

    if shared.segments is not None:
        theirs, step = Partials(shared.results, shared.lse), HEADS * shared.job_rows
        for level in range(tl.where(item.first_key > 0, LEVELS, 0)):
            segment = load_segment(shared.segments, item.request * LEVELS + level)
            row = segment.first_query * context.group + item.first_row + job_row
            partial = segment.first_partial + row // shared.job_rows * segment.kv_splits
            place = (partial * HEADS + kv_head) * shared.job_rows + row % shared.job_rows
            state = _add_partials(state, theirs, place, step, segment.kv_splits, valid, KV_SPLITS)
        tl.debug_barrier()  # every thread has read the stored result that is now replaced

    merged, merged_lse = state.acc / state.row_sum[:, None], state.row_max + tl.log2(state.row_sum)
    store_output(out, context, token, head, merged, merged_lse, valid)
    if out.counters is not None:
        dropped = _dropped_mass(partials, at, stride, item.kv_splits, merged_lse, valid)
        count_dropped_mass(out.counters + out.histogram, dropped, valid & (item.list_index >= 0))


@triton.jit
def merge_kernel(
    out: Output,
    partials: Partials,
    shared: SharedPartials,
    context: Context,
    work: WorkList,
    JOB_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    KV_SPLITS: tl.constexpr,
) -> None:
    """One program merges `ROWS` rows of one KV head, `KV_SPLITS` splits at a time, in some jobs."""
    index, item = tl.program_id(0), load_item(work.merge_items, tl.program_id(0))
    count = tl.load(work.counts + 1)
    while index < count:
        # Sparse decode lists every job.
        is_split = (item.kv_splits > 1) | (shared.segments is not None)
        if is_split & (tl.program_id(2) * ROWS < item.rows):
            _merge_rows(out, partials, shared, context, item, JOB_ROWS, ROWS, KV_SPLITS)
        index += tl.num_programs(0)
        item = load_item(work.merge_items, tl.minimum(index, count - 1))


def merge(
    out: Output,
    partials: Partials,
    context: Context,
    work: WorkList,
    job_rows: int,
    config: KernelConfig,
    shared: SharedPartials = NOTHING_SHARED,
    most_rows: int = UNBOUNDED,
) -> None:
    """Launch the merge. No job has more than `most_rows` of its `job_rows` in use."""
    # A query's rows go to at most four programs. More would each find too little to load.
    rows = max(1, job_rows // 16, min(triton.next_power_of_2(context.group.value), job_rows) // 4)
    if context.v.padded_dim.value >= _WIDE:
        rows = max(1, rows // 4)
    kv_splits = max(1, _ELEMENTS_PER_STEP // (rows * context.v.padded_dim.value))
    parts = triton.cdiv(min(job_rows, most_rows), rows)
    jobs = min(len(work.merge_items), max(1, _MOST_PROGRAMS // (context.v.heads.value * parts)))
    grid, sizes = (jobs, context.v.heads.value, parts), (job_rows, rows, kv_splits)
    launch(merge_kernel, grid, config, out, partials, shared, context, work, *sizes)
