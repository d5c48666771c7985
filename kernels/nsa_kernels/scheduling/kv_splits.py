"""How many KV splits each job gets.

The GPU runs a *wave* of `target` items at a time. A job's share of one wave is in proportion to its
keys, and by default it gets that many KV splits, rounded down, or one.

That can leave much of the last wave idle. So a launch that *fills waves* rounds a share up where
rounding down would lose much. The jobs that then lie past its last whole wave are its *tail*, and
they are split further, until they fill one more wave or two by themselves.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from nsa_kernels.common.work_list import LARGEST_TARGET, UNBOUNDED, WIDTH, kv_splits_of, split_rate

from .routing import DRAWING_QUERIES, Batch, Workload, workload_of

_NO_TAIL, _MOST_SPLITS = tl.constexpr(UNBOUNDED), tl.constexpr(LARGEST_TARGET)
_FULL_BODY, _FULL_TAIL = 0.9, tl.constexpr(0.8)  # the least that rounding down may keep
_MANY_SPLITS = 8


class Rates(NamedTuple):
    """The KV splits per tile of keys, in the whole step."""

    body: tl.tensor
    least_kept: tl.tensor  # as in `Target`
    tail: tl.tensor
    tail_from: tl.tensor  # the items of the whole waves


class Cut(NamedTuple):
    """How one request's jobs are split. The fields may be vectors over requests."""

    body_jobs: tl.tensor  # the first ones
    body_splits: tl.tensor  # of each of those
    tail_jobs: tl.tensor
    tail_splits: tl.tensor


class Target(NamedTuple):
    """What a launch aims for. These are floats, since an int would compile the scheduler anew."""

    wave: float  # the items that the GPU runs at once
    least_kept: float  # of a share, for it to be rounded down; 0 if the launch fills no waves


def target_of(wave: int, max_jobs: int, can_fill: bool) -> Target:
    """With few jobs, each has so many KV splits that rounding down loses little."""
    return Target(float(wave), _FULL_BODY if can_fill and max_jobs * _MANY_SPLITS > wave else 0.0)


@triton.jit
def _worthwhile(work: Workload, wanted: tl.tensor, PARAMS: tl.constexpr) -> tl.tensor:
    """The more rows a KV split has, the more keys it takes to pay for its partial result."""
    return tl.minimum(wanted, work.tiles // max(PARAMS.rows // 16, 2))


@triton.jit
def body_splits_of(work: Workload, rates: Rates, PARAMS: tl.constexpr) -> tl.tensor:
    splits = kv_splits_of(work.tiles, rates.body)
    if PARAMS.takes == DRAWING_QUERIES:  # its tiles are long, so take the fewest that are as short
        tiles = tl.maximum(work.tiles, 1)
        splits = tl.cdiv(tiles, tl.cdiv(tiles, splits))
    elif PARAMS.fills_waves:
        more = _worthwhile(
            work, splits + (splits < work.tiles * rates.body * rates.least_kept), PARAMS
        )
        splits = tl.maximum(splits, more)
    return splits


@triton.jit
def cut_of(work: Workload, earlier: tl.tensor, rates: Rates, PARAMS: tl.constexpr) -> Cut:
    """Split a request's jobs. Without a tail, there would be `earlier` items before its own."""
    splits = body_splits_of(work, rates, PARAMS)
    if PARAMS.fills_waves:
        body_jobs = tl.minimum(tl.maximum(rates.tail_from - earlier, 0) // splits, work.jobs)
        # The last jobs of a prompt with little context are short already.
        body_jobs = tl.where(work.seq_len >= 2 * work.query_len, body_jobs, work.jobs)
        share = work.tiles * rates.tail
        share = tl.where(tl.floor(share) >= share * _FULL_TAIL, share, 2 * share)
        finer = tl.maximum(
            _worthwhile(work, tl.minimum(share, _MOST_SPLITS).to(tl.int32), PARAMS), splits
        )
        return Cut(body_jobs, splits, work.jobs - body_jobs, finer)
    else:
        return Cut(work.jobs, splits, 0, splits)


@triton.jit
def cuts_of(work: Workload, earlier: tl.tensor, rates: Rates, PARAMS: tl.constexpr) -> tuple:
    """`cut_of` for a vector of requests. Also return each one's items without a tail."""
    items = work.jobs * body_splits_of(work, rates, PARAMS)
    if PARAMS.fills_waves:
        earlier += tl.cumsum(items, 0) - items
    return cut_of(work, earlier, rates, PARAMS), items


@triton.jit
def find_rates(batch: Batch, sizes: tl.tuple, target: Target, PARAMS: tl.constexpr) -> Rates:
    requests, offsets = sizes[0], tl.arange(0, WIDTH)
    load = tl.zeros([WIDTH], tl.float32)
    for first in range(0, requests, WIDTH):
        work = workload_of(batch, first + offsets, sizes, PARAMS)
        load += work.jobs.to(tl.float32) * work.tiles
    if PARAMS.takes == DRAWING_QUERIES:
        rate = split_rate(target.wave, load, 1)
    else:
        rate = split_rate(target.wave, load)
    tail_rate, tail_from = 0.0, tl.full([], _NO_TAIL, tl.int32)
    if PARAMS.fills_waves:
        if target.least_kept > 0:
            without = Rates(rate, target.least_kept, tail_rate, tail_from)
            tail_rate, tail_from = _find_tail(batch, sizes, target.wave, without, PARAMS)
    return Rates(rate, target.least_kept, tail_rate, tail_from)


@triton.jit
def _find_tail(
    batch: Batch, sizes: tl.tuple, target: float, rates: Rates, PARAMS: tl.constexpr
) -> tuple:
    """Its rate, and where it begins. An engine's padding, at the end, counts as no work."""
    requests, offsets, wave = sizes[0], tl.arange(0, WIDTH), tl.cast(target, tl.int32)
    counts = tl.zeros([WIDTH], tl.int32)
    for first in range(0, requests, WIDTH):
        work = workload_of(batch, first + offsets, sizes, PARAMS)
        counts += tl.where(work.tiles > 1, work.jobs * body_splits_of(work, rates, PARAMS), 0)
    total = tl.sum(counts)
    tail_from, tail_rate = tl.where(total > wave, total // wave * wave, _NO_TAIL), 0.0
    if total > tail_from:
        earlier, load = 0, tl.zeros([WIDTH], tl.float32)
        with_tail = Rates(rates.body, rates.least_kept, 0.0, tail_from)
        for first in range(0, requests, WIDTH):
            work = workload_of(batch, first + offsets, sizes, PARAMS)
            cut, items = cuts_of(work, earlier, with_tail, PARAMS)
            load += cut.tail_jobs.to(tl.float32) * work.tiles
            earlier += tl.sum(items)
        tail_rate = (target + 0.25) / tl.maximum(tl.sum(load), 1.0)  # rounds as `split_rate` does
    return tail_rate, tail_from
