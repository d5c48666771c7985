"""Score blocks for a team of prompt tokens, which then share one choice.

A few evenly spaced queries, the last among them, *probe* for the team. A probe weighs each block
against its *anchors*: the first block, and the last few before the team. The block's score is its
share of that pair, exp(logit) / (exp(logit) + anchors' mass), summed over the probes and the group.
So a head that looks only at the start or nearby has no say, and one pass over the blocks is enough.
"""

import torch
import triton
import triton.language as tl

from .addressing import Context, Rows, pages_of, rows
from .lists import Selection, candidates_end
from .scan import Estimates, estimate, load_probes
from .sketch import BLOCK, Sketches
from .softmax import FLOOR, Logits
from .tiles import Tile, launch
from .worklist import WorkList, chunk_range, item_rows, load_item

PROBES = tl.constexpr(16)
ANCHORS = tl.constexpr(5)


@triton.jit(do_not_specialize=["first_team", "end_team"])
def prompt_scan_kernel(
    estimates: Estimates,
    q: Rows,
    store: Sketches,
    context: Context,
    logits: Logits,
    selection: Selection,
    work: WorkList,
    first_team: int,
    end_team: int,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
    LDS_KEY: tl.constexpr,  # unread: see `launch`
) -> None:
    """One program sums `ROWS` of the probes' rows for a chunk of one team's blocks and a KV head.

    It reads only blocks that were complete before the team's first query.
    """
    index, kv_head = tl.program_id(0) // context.k.heads, tl.program_id(0) % context.k.heads
    item = load_item(work.items, index)
    in_round = (item.list_index >= first_team) & (item.list_index < end_team)
    if (index >= tl.load(work.counts)) | ~in_round:
        return

    lane = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    query = tl.cdiv((lane // context.group + 1) * (item.rows // context.group), PROBES) - 1
    probes = load_probes(
        q, context, logits, item, query * context.group + lane % context.group, kv_head
    )
    table, position = pages_of(context, item.request), item_rows(item, 0, kv_head, context.group)[2]

    before = position // BLOCK
    peak, mass = tl.full([ROWS], FLOOR, tl.float32), tl.zeros([ROWS], tl.float32)
    for first in range(before + 1 - ANCHORS, before + 1, BLOCKS):
        logit = estimate(
            probes, store, context, logits, table, kv_head, (first, before, 0), BLOCKS
        )[1]
        logit = tl.where(first + tl.arange(0, BLOCKS)[:, None] <= before, logit, FLOOR)
        new_peak = tl.maximum(peak, tl.max(logit, 0))
        mass = mass * tl.exp2(peak - new_peak) + tl.sum(tl.exp2(logit - new_peak[None, :]), 0)
        peak = new_peak
    anchored = tl.where(lane < PROBES * context.group, peak + tl.log2(mass), float("inf"))

    row = ((item.list_index - first_team) * context.k.heads + kv_head) * tl.num_programs(1)
    out = estimates.base + (row + tl.program_id(1)) * estimates.blocks
    end = candidates_end(position, selection.rule)
    first_tile, end_tile = chunk_range(item, 0, tl.cdiv(end, BLOCKS))
    for tile in range(first_tile, end_tile):
        blocks = tile * BLOCKS, end, end - 1
        block, logit = estimate(probes, store, context, logits, table, kv_head, blocks, BLOCKS)
        tl.store(out + block, tl.sum(1 / (1 + tl.exp2(anchored[None, :] - logit)), 1))


def parts_of(group: int, tile: Tile) -> int:
    """The programs among which the probes' rows are divided. Each leaves a sum of its own."""
    return triton.cdiv(PROBES.value * group, tile.rows)


def prompt_scan(
    estimates: Estimates,
    q: torch.Tensor,
    store: Sketches,
    context: Context,
    logits: Logits,
    selection: Selection,
    work: WorkList,
    teams: range,
    tile: Tile,
) -> None:
    grid = len(work.items) * context.k.heads.value, parts_of(context.group.value, tile)
    arguments = estimates, rows(q), store, context, logits, selection, work
    constants = tile.rows, tile.keys // BLOCK.value, tile.lds
    launch(prompt_scan_kernel, grid, tile, *arguments, teams.start, teams.stop, *constants)
