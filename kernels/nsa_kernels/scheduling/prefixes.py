"""Shared prefixes (cascade attention): find them in the block table, and schedule their attention.

The block tables of a step form a tree, which branches where two of them first differ. A *segment*
is a stretch of keys that ends at a branch, and its *sharers* are the queries of all the requests
below that branch. They attend to it together, in tiles of rows as large as prefill's, so its keys
are read once for each tile. Each request then reads only the keys after its last segment, and the
merge adds the results up.

Whether a segment is worth taking depends only on its branch and on the segments above it. So every
request walks its own path from the root, and all that pass a branch agree without communicating.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from nsa_kernels.common.kernel_config import KernelConfig
from nsa_kernels.common.launch import launch
from nsa_kernels.common.work_list import (
    UNBOUNDED,
    WIDTH,
    Item,
    WorkList,
    kv_splits_of,
    split_rate,
    store_items,
)

LEVELS = tl.constexpr(4)  # the most segments of one request
PEERS = tl.constexpr(128)  # requests are compared in runs of this many
_PAGES_PER_STEP = tl.constexpr(64)
_SEGMENT_JOB_COST = tl.constexpr(2.0)  # its time for a key, over exact decode's
_NO_BRANCH = tl.constexpr(UNBOUNDED)


class Segment(NamedTuple):
    """One request's part in one segment. At a level that it does not use, every field is 0."""

    leader: tl.tensor  # the index of the first sharing request's entry for this segment
    begin: tl.tensor  # the segment's keys are [begin, end)
    end: tl.tensor
    queries: tl.tensor  # in the leader's entry, how many sharers there are. In the others, 0
    first_query: tl.tensor  # where this request's queries start among the sharers
    # The scheduler fills these in.
    first_partial: tl.tensor  # of the segment's first job
    kv_splits: tl.tensor  # of each of its jobs


_FIELDS = tl.constexpr(len(Segment._fields))
_FIRST_PARTIAL = tl.constexpr(Segment._fields.index("first_partial"))


class Prefixes(NamedTuple):
    """What the requests of one step share. Each tensor is int32."""

    own_from: tl.tensor = None  # [requests]: the end of each one's last segment, or 0
    segments: tl.tensor = None  # [requests * LEVELS, fields]
    sharers: tl.tensor = None  # [capacity, 2]: token in q and position, segment after segment


NO_PREFIXES = Prefixes()


class SharingParams(NamedTuple):
    """The sizes that decide which segments are taken."""

    page_size: int
    group: int  # query heads per KV head
    rows: int  # of a job that attends to a segment
    keys: int  # a segment starts and ends at multiples of this, so that no tile straddles it
    min_spared: int  # the fewest reads of a key that a segment must spare
    draws_from: int = 0  # the context from which a request that shares nothing would draw; or 0
    draws: int = 0  # about how many tokens it would then draw


@triton.jit
def load_segment(segments: tl.tensor, index: tl.tensor) -> Segment:
    at = segments + index * _FIELDS
    return Segment(
        tl.load(at),
        tl.load(at + 1),
        tl.load(at + 2),
        tl.load(at + 3),
        tl.load(at + 4),
        tl.load(at + 5),
        tl.load(at + 6),
    )


@triton.jit
def load_sharer(sharers: tl.tensor, index: tl.tensor) -> tuple:
    """The token in q, and the position in its request."""
    return tl.load(sharers + 2 * index), tl.load(sharers + 2 * index + 1)


@triton.jit
def _common_keys(
    ours: tl.tensor, theirs: tl.tensor, common: tl.tensor, PARAMS: tl.constexpr
) -> tl.tensor:
    """Lower each bound in `common` to where that peer's row of the block table leaves ours.

    Every page is compared. An engine shares a page only after equal pages, but a caller need not.
    """
    first = 0
    while first * PARAMS.page_size < tl.max(common):
        index = first + tl.arange(0, _PAGES_PER_STEP)
        key = index * PARAMS.page_size
        undecided = key[None, :] < common[:, None]
        our_pages = tl.load(ours + index, key < tl.max(common))
        their_pages = tl.load(theirs[:, None] + index[None, :], undecided)
        differs = undecided & (their_pages != our_pages[None, :])
        common = tl.min(tl.where(differs, key[None, :], common[:, None]), 1)
        first += _PAGES_PER_STEP
    return common // PARAMS.keys * PARAMS.keys


@triton.jit
def _next_branch(common: tl.tensor, after: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(common > after, common, _NO_BRANCH))


@triton.jit
def _cost_alone(cached: tl.tensor, query_len: tl.tensor, PARAMS: tl.constexpr) -> tl.tensor:
    """The time of a request that shares nothing, in keys that exact decode would read in it.

    The draw scans a key in a tenth of that time, gathers one in over twice that time, and takes a
    quarter more for each further query.
    """
    drawing = (cached * 0.1 + PARAMS.draws * 2.5) * (0.75 + 0.25 * query_len)
    return tl.where(cached + query_len >= PARAMS.draws_from, drawing, cached)


@triton.jit(do_not_specialize=["requests", "short_len", "max_jobs"])
def prefix_kernel(
    prefixes: Prefixes,
    block_table: tl.tensor,
    table_stride: int,
    query_start: tl.tensor,
    seq_lens: tl.tensor,
    requests: int,
    short_len: int,
    max_jobs: int,
    ALL_PARAMS: tl.constexpr,
) -> None:
    """One program finds the segments of one request.

    Each job of a segment must spare 1 / `max_jobs` of the keys that the peers would read. So the
    peers' segments have at most `max_jobs` jobs in all, which bounds the work list.
    """
    PARAMS: tl.constexpr = _sharing_params(ALL_PARAMS)
    request = tl.program_id(0)
    peer = request // PEERS * PEERS + tl.arange(0, PEERS)
    real, is_self = peer < requests, peer == request
    query_len = tl.load(query_start + peer + 1, real, 0) - tl.load(query_start + peer, real, 0)
    cached = tl.maximum(tl.load(seq_lens + peer, real, 0) - query_len, 0)  # seen by every query
    cached = tl.where((query_len > 0) & (query_len <= short_len), cached, 0)

    bound = tl.where(is_self, 0, tl.minimum(cached, tl.sum(tl.where(is_self, cached, 0))))
    ours = block_table + request.to(tl.int64) * table_stride
    common = _common_keys(ours, block_table + peer.to(tl.int64) * table_stride, bound, PARAMS)

    all_keys = tl.sum(cached.to(tl.float32))
    entries = prefixes.segments + request * LEVELS * _FIELDS
    level, begin, end = 0, 0, _next_branch(common, 0)
    while (end < _NO_BRANCH) & (level < LEVELS):
        below = (common >= end) | is_self
        queries = tl.sum(tl.where(below, query_len, 0))
        jobs = tl.cdiv(queries * PARAMS.group, PARAMS.rows)
        spared = (end - begin).to(tl.float32) * (tl.sum(below.to(tl.int32)) - jobs)
        pays = (spared >= PARAMS.min_spared) & (spared * max_jobs >= all_keys * jobs)
        if PARAMS.draws_from > 0:  # with its first segment, a request stops drawing
            gained = tl.where(below, _cost_alone(cached, query_len, PARAMS) - (cached - end), 0.0)
            pays &= (level > 0) | (tl.sum(gained) >= jobs * _SEGMENT_JOB_COST * end)
        if pays:
            leader = tl.min(tl.where(below, peer, request))
            first_query = tl.sum(tl.where(below & (peer < request), query_len, 0))
            led = tl.where(leader == request, queries, 0)
            fields = leader * LEVELS + level, begin, end, led, first_query
            for nth in tl.static_range(len(fields)):
                tl.store(entries + level * _FIELDS + nth, fields[nth])
            level, begin = level + 1, end
        end = _next_branch(common, end)

    tl.store(prefixes.own_from + request, begin)
    cell = tl.arange(0, LEVELS * 8)
    tl.store(entries + cell, 0, (cell >= level * _FIELDS) & (cell < LEVELS * _FIELDS))


@triton.constexpr_function
def _sharing_params(params: tuple[int, ...]) -> SharingParams:
    return SharingParams(*params)  # the interpreter of Triton 3.6 passes plain tuples


def find_prefixes(
    block_table: torch.Tensor,
    query_start: torch.Tensor,
    seq_lens: torch.Tensor,
    short_len: int,
    max_jobs: int,
    params: SharingParams,
    config: KernelConfig,
) -> Prefixes:
    """Find what the requests of at most `short_len` queries share, with no device-to-host copy.

    The segments will have at most `max_jobs` jobs. `write_shared_items` must follow.
    """
    requests = len(seq_lens)
    most_sharers = max_jobs * triton.cdiv(params.rows, params.group)
    shapes = (requests,), (requests * LEVELS.value, _FIELDS.value), (most_sharers, 2)
    prefixes = Prefixes(*map(seq_lens.new_empty, shapes))
    tensors = block_table, block_table.stride(0), query_start, seq_lens
    sizes = requests, short_len, max_jobs // triton.cdiv(requests, PEERS.value)
    launch(prefix_kernel, (requests,), config, prefixes, *tensors, *sizes, params)
    return prefixes


@triton.jit
def _work_of(segments: tl.tensor, index: tl.tensor, end: tl.tensor, PARAMS: tl.constexpr) -> tuple:
    """The sharers, jobs and tiles of those entries. Only leaders before `end` have any jobs."""
    segment = load_segment(segments, tl.minimum(index, tl.maximum(end - 1, 0)))
    queries = tl.where(index < end, segment.queries, 0)
    jobs = tl.cdiv(queries * PARAMS.group, PARAMS.rows)
    return queries, jobs, (segment.end - segment.begin) // PARAMS.keys


@triton.jit
def _sums_before(
    segments: tl.tensor, end: tl.tensor, rate: tl.tensor, PARAMS: tl.constexpr
) -> tuple:
    """The items and the sharers of the segments whose leaders come before the entry `end`."""
    items, sharers = 0, 0
    for first in range(0, end, WIDTH):
        queries, jobs, tiles = _work_of(segments, first + tl.arange(0, WIDTH), end, PARAMS)
        items += tl.sum(jobs * kv_splits_of(tiles, rate))
        sharers += tl.sum(queries)
    return items, sharers


@triton.jit
def _write_segment(
    work: WorkList,
    prefixes: Prefixes,
    batch: tl.tuple,
    entry: tl.tensor,
    rate: tl.tensor,
    PARAMS: tl.constexpr,
) -> None:
    """List a request's queries among a segment's sharers. The leader writes the items too."""
    request, offsets = entry // LEVELS, tl.arange(0, WIDTH)
    segment = load_segment(prefixes.segments, entry)
    first_item, first_sharer = _sums_before(prefixes.segments, segment.leader, rate, PARAMS)
    kv_splits = kv_splits_of((segment.end - segment.begin) // PARAMS.keys, rate)
    tl.store(prefixes.segments + entry * _FIELDS + _FIRST_PARTIAL, first_item)
    tl.store(prefixes.segments + entry * _FIELDS + _FIRST_PARTIAL + 1, kv_splits)

    token = tl.load(batch.query_start + request) + offsets  # a short run is under `WIDTH`
    from_end = token - tl.load(batch.query_start + request + 1)
    sharer = prefixes.sharers + 2 * (first_sharer + segment.first_query + offsets)
    tl.store(sharer, token, from_end < 0)
    tl.store(sharer + 1, tl.load(batch.seq_lens + request) + from_end, from_end < 0)

    rows = segment.queries * PARAMS.group
    items = tl.cdiv(rows, PARAMS.rows) * kv_splits
    for first in range(0, items, WIDTH):
        index = first + offsets
        first_row = index // kv_splits * PARAMS.rows
        item = Item(
            request=request,
            query_start=first_sharer,
            query_len=segment.queries,
            seq_len=segment.end,
            first_row=first_row,
            rows=tl.minimum(rows - first_row, PARAMS.rows),
            kv_split=index % kv_splits,
            kv_splits=kv_splits,
            partial=first_item + index,
            list_index=-1,
            first_key=segment.begin,
        )
        store_items(work.items, first_item + index, item, index < items)


@triton.jit
def write_shared_items(
    work: WorkList,
    prefixes: Prefixes,
    batch: tl.tuple,
    requests: int,
    target: float,
    PARAMS: tl.constexpr,
) -> None:
    """Schedule one request's segments, as the scheduler does a request's own keys.

    An item stands for a request whose queries are the segment's sharers, and whose context ends
    with the segment. The program after the last request's counts the items.
    """
    request, entries = tl.program_id(0), requests * LEVELS
    if tl.load(prefixes.own_from + request, request < requests, other=1) > 0:
        load = tl.zeros([WIDTH], tl.float32)
        for first in range(0, entries, WIDTH):
            index = first + tl.arange(0, WIDTH)
            _, jobs, tiles = _work_of(prefixes.segments, index, entries, PARAMS)
            load += jobs.to(tl.float32) * tiles
        rate = split_rate(target, load)
        if request == requests:
            tl.store(work.counts, _sums_before(prefixes.segments, entries, rate, PARAMS)[0])
        else:
            for entry in range(request * LEVELS, (request + 1) * LEVELS):
                if load_segment(prefixes.segments, entry).end > 0:
                    _write_segment(work, prefixes, batch, entry, rate, PARAMS)
