"""Sparse prefill's draw of blocks: its workspace, and its launches.

    prompt_total -> prompt_scan -> prompt_draw

A workspace that follows the longest context could be huge, so it has a cap. Query blocks that do
not fit under it are taken in further *rounds*.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton

from nsa_backend._core.layer_spec import LayerSpec
from nsa_backend._core.summary import BLOCK_SIZE
from nsa_kernels.cache.sketch import Sketches
from nsa_kernels.common.addressing import Context
from nsa_kernels.common.block_indices import BlockIndices
from nsa_kernels.common.draw_rule import QUERY_BLOCK, SAMPLED_QUERIES, DrawRule
from nsa_kernels.common.launch import constant
from nsa_kernels.common.score_mod import ScoreMod
from nsa_kernels.selection.prefill_draw import draw_blocks
from nsa_kernels.selection.prefill_scan import Weights, parts_of, weigh_blocks
from nsa_kernels.selection.prefill_totals import find_prefill_totals
from nsa_kernels.selection.totals import SUMS

from .launcher import Launch, Launcher

WEIGHT_BYTES = 64 << 20
"""The cap on the blocks' weights, unless a single query block needs more."""


class Inputs(NamedTuple):
    """What one layer selects from."""

    q: torch.Tensor
    sketches: Sketches
    context: Context
    score_mod: ScoreMod
    counters: torch.Tensor | None


def _rounds(lists: int, per_round: int) -> Iterator[range]:
    return (range(first, min(first + per_round, lists)) for first in range(0, lists, per_round))


class BlockSelector:
    """Draws blocks for up to `lists` query blocks of prompt tokens."""

    def __init__(
        self, launcher: Launcher, layer: LayerSpec, rule: DrawRule, max_len: int, lists: int
    ) -> None:
        self._launcher, self._rule = launcher, DrawRule(*map(constant, rule))
        # A multiple of 16, like any other, so that Triton compiles nothing new for this width.
        width = triton.cdiv(max_len, 16 * BLOCK_SIZE) * 16
        self._shape = lists, layer.kv_heads, width
        self._sums_shape = lists, layer.kv_heads, SAMPLED_QUERIES.value * layer.group, SUMS.value
        parts = parts_of(layer.group, launcher.config("prompt_scan"))
        per_round = min(lists, max(1, WEIGHT_BYTES // (4 * layer.kv_heads * parts * width)))
        self._weights_shape = per_round, layer.kv_heads, parts, width

    def workspace_bytes(self) -> int:
        lists, kv_heads, capacity = self._shape
        floats = math.prod(self._weights_shape) + math.prod(self._sums_shape)
        return 4 * (floats + lists * kv_heads * (2 * capacity + 1))

    def select(self, scan: Launch, inputs: Inputs) -> BlockIndices:
        (config, work, _), (q, sketches, context, score_mod, counters) = scan, inputs
        lists, kv_heads, capacity = self._shape
        blocks, cache_blocks = (q.new_empty(self._shape, dtype=torch.int32) for _ in range(2))
        dropped = q.new_empty((lists, kv_heads), dtype=torch.int32)
        indices = BlockIndices(blocks, cache_blocks, None, dropped, capacity, None, QUERY_BLOCK)
        per_round, _, parts, width = self._weights_shape
        sums = q.new_empty(self._sums_shape, dtype=torch.float32)
        workspace = q.new_empty(self._weights_shape, dtype=torch.float32)
        weights, rule = Weights(workspace, width, constant(parts)), self._rule
        total, drawing = map(self._launcher.config, ("prompt_total", "prompt_draw"))
        find_prefill_totals(sums, q, context, score_mod, rule, work, total)
        for some in _rounds(lists, per_round):
            weigh_blocks(weights, sums, q, sketches, context, score_mod, rule, work, some, config)
            draw_blocks(indices, weights, context, rule, work, some, counters, drawing)
        return indices
