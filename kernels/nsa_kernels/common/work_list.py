"""Work lists: the items that the scheduler writes, and that the programs of a launch read.

A request's *rows* are its queries times the heads of a GQA group. A *job* is one tile of rows. When
there are too few jobs to fill the GPU, each job's keys are cut into *KV splits*, in proportion to
its length (as in Flash-Decoding). An *item* is one KV split of one job, and one program per KV head
runs it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

UNBOUNDED = 2**31 - 1
LARGEST_TARGET = 2047  # times the longest context's 2**20 tiles, fits int32 in `kv_split_range`
WIDTH = tl.constexpr(256)  # the requests, or items, that one iteration of a scheduler's loop takes
_MIN_SPLIT_TILES = tl.constexpr(2)  # the fewest tiles of keys in a KV split


class Item(NamedTuple):
    """One entry of a work list: one KV split of one job."""

    request: tl.tensor
    query_start: tl.tensor  # the request's first token in q
    query_len: tl.tensor
    seq_len: tl.tensor
    first_row: tl.tensor  # counted within the request
    rows: tl.tensor
    kv_split: tl.tensor  # which of the job's `kv_splits` this is
    kv_splits: tl.tensor
    partial: tl.tensor  # the workspace slot for its result, if that is to be merged
    list_index: tl.tensor  # its list in `BlockIndices`, or -1 for none; if it draws, its job
    first_key: tl.tensor  # the keys before this are a prefix that other items read; whole tiles


ITEM_FIELDS = tl.constexpr(len(Item._fields))


class WorkList(NamedTuple):
    items: tl.tensor  # [capacity, fields] int32
    # The follow-up kernel's work: the first item of each job that has KV splits to merge or, in a
    # launch that draws, of every job.
    merge_items: tl.tensor
    counts: tl.tensor  # int32: how many items and merge items are in use, and then `tally_of`


@triton.jit
def store_items(table: tl.tensor, index: tl.tensor, item: Item, mask: tl.tensor) -> None:
    for field in tl.static_range(ITEM_FIELDS):
        tl.store(table + index * ITEM_FIELDS + field, item[field], mask)


@triton.jit
def load_item(table: tl.tensor, index: tl.tensor) -> Item:
    at = table + index * ITEM_FIELDS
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
        tl.load(at + 10),
    )


@triton.jit
def item_rows(item: Item, tile_row: tl.tensor, kv_head: tl.tensor, GROUP: tl.constexpr) -> tuple:
    """Each row's token in q, head and position. Rows past the item's last one repeat it."""
    row = item.first_row + tl.minimum(tile_row, item.rows - 1)
    query = row // GROUP
    position = item.seq_len - item.query_len + query
    return item.query_start + query, kv_head * GROUP + row % GROUP, position


@triton.jit
def kv_split_range(item: Item, begin: tl.tensor, end: tl.tensor) -> tuple:
    """Divide the tiles [begin, end) evenly among the KV splits, and return the item's range."""
    tiles = tl.maximum(end - begin, 0)
    first = begin + tiles * item.kv_split // item.kv_splits
    return first, begin + tiles * (item.kv_split + 1) // item.kv_splits


@triton.jit
def split_rate(target: float, load: tl.tensor, LEAST: tl.constexpr = _MIN_SPLIT_TILES) -> tl.tensor:
    """The KV splits per tile of keys, for jobs whose tiles add up to the sum of `load`.

    With the half, rounding can neither lose a split nor add one. A split has `LEAST` tiles or more.
    """
    return tl.minimum((target + 0.5) / tl.maximum(tl.sum(load), 1.0), 1 / LEAST)


@triton.jit
def kv_splits_of(tiles: tl.tensor, rate: tl.tensor) -> tl.tensor:
    return tl.maximum((tiles * rate).to(tl.int32), 1)
