"""Combine the chunks of a job, each weighted by its share of the softmax."""

from typing import NamedTuple

import triton
import triton.language as tl

from .addressing import Context
from .output import Output, emit
from .softmax import FLOOR
from .tiles import Tile, launch
from .worklist import WorkList, item_rows, load_item

_ELEMENTS_PER_STEP = 8192


class Partials(NamedTuple):
    """Scratch for the results of chunks, in float32."""

    results: tl.tensor  # [partials * kv_heads, rows, padded_dim]; or None, like the output's rows
    log_masses: tl.tensor  # [partials * kv_heads, rows]


@triton.jit
def store_partial(
    partials: Partials, index: tl.tensor, result: tl.tensor, log_mass: tl.tensor, live: tl.tensor
) -> None:
    ROWS: tl.constexpr = result.shape[0]
    DIM: tl.constexpr = result.shape[1]
    row = index * ROWS + tl.arange(0, ROWS)
    if partials.results is not None:
        tl.store(partials.results + row[:, None] * DIM + tl.arange(0, DIM), result, live[:, None])
    tl.store(partials.log_masses + row, log_mass, live)


@triton.jit
def merge_kernel(
    out: Output,
    partials: Partials,
    context: Context,
    work: WorkList,
    JOB_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """One program merges `ROWS` rows of one job and KV head, `CHUNKS` chunks at a time.

    The order is fixed, so the result is the same on every run.
    """
    DIM: tl.constexpr = context.v.padded_dim
    index, kv_head, first_row = tl.program_id(0), tl.program_id(1), tl.program_id(2) * ROWS
    item = load_item(work.finishers, index)
    if (index >= tl.load(work.counts + 1)) | (first_row >= item.rows):
        return

    lane = first_row + tl.arange(0, ROWS)
    live = lane < item.rows
    peak = tl.full([ROWS], FLOOR, tl.float32)
    mass = tl.zeros([ROWS], tl.float32)
    total = tl.zeros([ROWS, DIM], tl.float32)
    for first in range(0, item.chunks, CHUNKS):
        chunk = first + tl.arange(0, CHUNKS)[:, None]
        row = ((item.partial + chunk) * context.v.heads + kv_head) * JOB_ROWS + lane[None, :]
        present = (chunk < item.chunks) & live[None, :]  # [CHUNKS, ROWS]
        log_mass = tl.load(partials.log_masses + row, present, other=FLOOR)
        result = 0.0
        if partials.results is not None:
            pointers = partials.results + row[:, :, None] * DIM + tl.arange(0, DIM)
            result = tl.load(pointers, present[:, :, None], other=0.0)

        new_peak = tl.maximum(peak, tl.max(log_mass, 0))
        weight, decay = tl.exp2(log_mass - new_peak[None, :]), tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(weight, 0)
        total = total * decay[:, None] + tl.sum(weight[:, :, None] * result, 0)
        peak = new_peak

    token, head, _ = item_rows(item, lane, kv_head, context.group)
    emit(out, context, token, head, total / mass[:, None], peak + tl.log2(mass), live)


def merge(
    out: Output,
    partials: Partials,
    context: Context,
    work: WorkList,
    job_rows: int,
    tile: Tile,
) -> None:
    # A query's rows go to at most four programs. More would each find too little to load.
    step = max(1, job_rows // 16, min(triton.next_power_of_2(context.group.value), job_rows) // 4)
    chunks = max(1, _ELEMENTS_PER_STEP // (step * context.v.padded_dim.value))
    grid = work.finishers.shape[0], context.v.heads.value, job_rows // step
    launch(merge_kernel, grid, tile, out, partials, context, work, job_rows, step, chunks)
