"""Cut a batch into work items, on the device, from its live lengths.

A request's queries times its GQA group are its *rows*. A *job* is one tile of those rows. When
there are too few jobs to fill the GPU, each job's keys are cut into *chunks*, in proportion to
its length. An *item* is one chunk of one job, and one program per KV head runs it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .tiles import Tile, launch

UNBOUNDED = 2**31 - 1
_UNBOUNDED = tl.constexpr(UNBOUNDED)
LARGEST_TARGET = 2047  # times the 2**20 tiles of the longest context, it fits `chunk_range`'s int32

# The stages that take a work list.
PREFILL = tl.constexpr(0)  # attention for long runs of queries
DECODE = tl.constexpr(1)  # attention for short runs, and for every query that selects
SCAN = tl.constexpr(2)  # block scoring, for generating queries that select
PROMPT_SCAN = tl.constexpr(3)  # and for the teams of prompt tokens that do

PROMPT_TEAM = tl.constexpr(128)  # the prompt tokens that share a choice of blocks
SHORT_PROMPT = tl.constexpr(8)  # a chunk of at most this many makes none
_STEP = tl.constexpr(256)
_LEAST_TILES = tl.constexpr(2)  # of a chunk


class Item(NamedTuple):
    request: tl.tensor
    query_start: tl.tensor  # the request's first token in q
    query_len: tl.tensor
    seq_len: tl.tensor
    first_row: tl.tensor  # counted within the request
    rows: tl.tensor
    chunk: tl.tensor
    chunks: tl.tensor
    partial: tl.tensor  # where a chunk leaves its result, when there are several
    list_index: tl.tensor  # of its query's or its team's list of blocks, or -1


_FIELDS = tl.constexpr(len(Item._fields))


class WorkList(NamedTuple):
    items: tl.tensor  # [capacity, fields] int32
    # What the next kernel finishes: the first item of each job that has chunks to merge, or in a
    # scan, of each query or team that selects.
    finishers: tl.tensor
    counts: tl.tensor  # [2] int32: how many of each are in use


class Batch(NamedTuple):
    query_start: tl.tensor
    seq_lens: tl.tensor
    generating: tl.tensor  # [requests] bool, or None for all


class Cut(NamedTuple):
    """How one stage cuts its requests."""

    stage: int
    group: int
    rows: int  # of a job
    keys: int  # of a tile
    reach: int  # the most keys that one exact job can see
    budget: int = 0  # the keys that a generating query attends to, if it selects
    selects_from: int = 0  # the shortest context at which one does, or 0 if none does
    prompts_from: int = 0  # the same for the first query of a team of prompt tokens
    team: int = 0  # or else, if every query has a list, how many share one


class Order(NamedTuple):
    """What the host asks of one stage's list."""

    cut: Cut
    max_jobs: int
    target: int  # the items to aim for. With 1, no job is split


class _Share(NamedTuple):
    """What one request, or each of a vector of them, brings to a stage."""

    query_start: tl.tensor
    query_len: tl.tensor
    seq_len: tl.tensor
    team_rows: tl.tensor  # the rows that share a list, or all. No job crosses from one to the next
    lists: tl.tensor  # how many of its last teams have one
    jobs: tl.tensor
    tiles: tl.tensor  # of its longest job


@triton.jit
def _share(batch: Batch, request: tl.tensor, sizes: tl.tuple, CUT: tl.constexpr) -> _Share:
    """Tokens past the last request count as one more request, with no keys."""
    requests, tokens, short_len, generating_len = sizes
    real = request < requests
    start = tl.load(batch.query_start + request, request <= requests, other=tokens)
    query_len = tl.load(batch.query_start + request + 1, real, other=tokens) - start
    seq_len = tl.load(batch.seq_lens + request, real, other=0)

    selecting, teams = query_len * 0, query_len * 0  # of its last queries, and of its last teams
    if CUT.selects_from > 0:
        generating = query_len <= generating_len
        if batch.generating is not None:
            generating &= tl.load(batch.generating + request, real, other=0) != 0
        long_enough = tl.maximum(seq_len - CUT.selects_from + 1, 0)
        selecting = tl.where(generating, tl.minimum(long_enough, query_len), 0)
        if CUT.prompts_from > 0:
            too_early = CUT.prompts_from - 1 - (seq_len - query_len)  # of its first queries
            early = tl.minimum(tl.maximum(too_early, 0), query_len)
            teams = tl.cdiv(query_len, PROMPT_TEAM) - tl.cdiv(early, PROMPT_TEAM)
            teams = tl.where(generating | (query_len <= SHORT_PROMPT), 0, teams)
    selects = selecting > 0
    short = selects | ((tl.where(real, query_len, _UNBOUNDED) <= short_len) & (teams == 0))

    if CUT.stage >= SCAN:
        taken, keys = selects if CUT.stage == SCAN else teams > 0, seq_len
    else:
        taken = short if CUT.stage == DECODE else ~short
        keys = tl.where(selects, CUT.budget, tl.minimum(seq_len, CUT.reach))
        keys = tl.where(teams > 0, CUT.prompts_from, keys)

    if CUT.team > 0:
        team, lists = CUT.team, tl.where(taken & (seq_len > 0), tl.cdiv(query_len, CUT.team), 0)
    elif CUT.stage == PREFILL or CUT.stage == PROMPT_SCAN:
        team, lists = tl.where(teams > 0, PROMPT_TEAM, tl.maximum(query_len, 1)), teams
    else:
        team, lists = tl.where(selects, 1, tl.maximum(query_len, 1)), selecting
    jobs = query_len // team * tl.cdiv(team * CUT.group, CUT.rows)
    jobs = tl.where(taken, jobs + tl.cdiv(query_len % team * CUT.group, CUT.rows), 0)
    return _Share(start, query_len, seq_len, team * CUT.group, lists, jobs, tl.cdiv(keys, CUT.keys))


@triton.jit
def _store_items(table: tl.tensor, index: tl.tensor, item: Item, mask: tl.tensor) -> None:
    for field in tl.static_range(_FIELDS):
        tl.store(table + index * _FIELDS + field, item[field], mask)


@triton.jit
def load_item(table: tl.tensor, index: tl.tensor) -> Item:
    at = table + index * _FIELDS
    return Item(
        tl.load(at),
        tl.load(at + 1),
        tl.load(at + 2),
        tl.load(at + 3),
        tl.load(at + 4),
        tl.load(at + 5),
        tl.load(at + 6),
        tl.load(at + 7),
        tl.load(at + 8),
        tl.load(at + 9),
    )


@triton.jit
def item_rows(item: Item, lane: tl.tensor, kv_head: tl.tensor, GROUP: tl.constexpr) -> tuple:
    """The token in q, head and position of the item's rows. Spare lanes repeat the last row."""
    row = item.first_row + tl.minimum(lane, item.rows - 1)
    query = row // GROUP
    position = item.seq_len - item.query_len + query
    return item.query_start + query, kv_head * GROUP + row % GROUP, position


@triton.jit
def chunk_range(item: Item, begin: tl.tensor, end: tl.tensor) -> tuple:
    """The item's even part of the tiles [begin, end)."""
    tiles = tl.maximum(end - begin, 0)
    first = begin + tiles * item.chunk // item.chunks
    return first, begin + tiles * (item.chunk + 1) // item.chunks


@triton.jit
def _chunks(share: _Share, rate: tl.tensor) -> tl.tensor:
    return tl.maximum((share.tiles * rate).to(tl.int32), 1)


@triton.jit
def _list_request(
    work: WorkList, batch: Batch, sizes: tl.tuple, target: float, CUT: tl.constexpr
) -> None:
    """Each job gets its share of `target` chunks, rounded down, or one if that is none.

    So the jobs that are split have at most `target` chunks in all, and number at most half of that.
    The capacity of every list, and of the scratch for partial results, rests on this.
    """
    request, requests = tl.program_id(0), sizes[0]
    lane = tl.arange(0, _STEP)

    load = tl.zeros([_STEP], tl.float32)
    for first in range(0, requests, _STEP):
        other = _share(batch, first + lane, sizes, CUT)
        load += other.jobs.to(tl.float32) * other.tiles
    # Chunks for each tile. With the half, rounding can neither lose a chunk nor add one.
    rate = tl.minimum((target + 0.5) / tl.maximum(tl.sum(load), 1.0), 1 / _LEAST_TILES)

    first_item, first_partial, first_merge, first_list = 0, 0, 0, 0
    for first in range(0, request, _STEP):
        other = _share(batch, first + lane, sizes, CUT)
        before = first + lane < request
        other_chunks = _chunks(other, rate)
        split_jobs = tl.where(before & (other_chunks > 1), other.jobs, 0)
        first_item += tl.sum(tl.where(before, other.jobs * other_chunks, 0))
        first_partial += tl.sum(split_jobs * other_chunks)
        first_merge += tl.sum(split_jobs)
        first_list += tl.sum(tl.where(before, other.lists, 0))

    own = _share(batch, request, sizes, CUT)
    chunks = _chunks(own, rate)
    rows, jobs_per_team = own.query_len * CUT.group, tl.cdiv(own.team_rows, CUT.rows)
    for first in range(0, own.jobs * chunks, _STEP):
        index = first + lane
        live, chunk = index < own.jobs * chunks, index % chunks
        job = own.jobs - 1 - index // chunks  # the last queries see most keys, so they start first
        team, offset = job // jobs_per_team, job % jobs_per_team * CUT.rows
        nth = team - (tl.cdiv(rows, own.team_rows) - own.lists)
        list_index = tl.where(nth >= 0, first_list + nth, -1)
        in_team = tl.minimum(rows - team * own.team_rows, own.team_rows)
        item = Item(
            request,
            own.query_start,
            own.query_len,
            own.seq_len,
            team * own.team_rows + offset,
            tl.minimum(in_team - offset, CUT.rows),
            chunk,
            chunks,
            first_partial + index,
            list_index,
        )
        _store_items(work.items, first_item + index, item, live)
        live &= chunk == 0
        if CUT.stage >= SCAN:
            _store_items(work.finishers, list_index, item, live & (offset == 0) & (nth >= 0))
        else:
            _store_items(work.finishers, first_merge + job, item, live & (chunks > 1))

    if request == requests:
        tl.store(work.counts, first_item + own.jobs)
        tl.store(work.counts + 1, first_list if CUT.stage >= SCAN else first_merge)


@triton.constexpr_function
def _nth(cuts: tuple[Cut, ...], index: int) -> Cut:
    return Cut(*cuts[index])  # the interpreter of Triton 3.6 passes plain tuples


@triton.jit(do_not_specialize=["requests", "tokens", "short_len", "generating_len"])
def plan_kernel(
    lists: tl.tuple,
    targets: tl.tuple,
    batch: Batch,
    requests: int,
    tokens: int,
    short_len: int,
    generating_len: int,
    CUTS: tl.constexpr,
) -> None:
    """One program lists one request's items for one stage, after those of the requests before it.

    Every program derives the same chunk size from the whole batch, so none waits for another.
    """
    for stage in tl.static_range(len(lists)):
        if tl.program_id(1) == stage:
            sizes = (requests, tokens, short_len, generating_len)
            _list_request(lists[stage], batch, sizes, targets[stage], _nth(CUTS, stage))


def _allocate(order: Order, device: torch.device) -> WorkList:
    cut, max_jobs, target = order
    finishers = max_jobs if cut.stage >= SCAN else min(max_jobs, target // 2)
    shapes = (max_jobs + target, _FIELDS.value), (finishers, _FIELDS.value), (2,)
    return WorkList(*(torch.empty(shape, dtype=torch.int32, device=device) for shape in shapes))


def plan(
    batch: Batch,
    tokens: int,
    orders: Sequence[Order],
    short_len: int,
    generating_len: int,
    tile: Tile,
) -> tuple[WorkList, ...]:
    """List each stage's items, and read nothing back.

    Runs of at most `short_len` queries go to `DECODE`. None over `generating_len` selects.
    """
    requests, device = batch.seq_lens.shape[0], batch.seq_lens.device
    lists = tuple(_allocate(order, device) for order in orders)
    targets = tuple(float(order.target) for order in orders)  # Triton would specialise on an int
    sizes = requests, tokens, short_len, generating_len
    cuts = tuple(order.cut for order in orders)
    launch(plan_kernel, (requests + 1, len(lists)), tile, lists, targets, batch, *sizes, cuts)
    return lists
