"""Sparse prefill's choice of blocks: its workspace, and its launches.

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
from nsa_kernels.common.block_indices import BlockIndices, TopK, indices_per_query_block
from nsa_kernels.common.launch import constant
from nsa_kernels.common.schedule import PREFILL_QUERY_BLOCK
from nsa_kernels.common.score_mod import ScoreMod
from nsa_kernels.selection.prefill_scores import Estimates, parts_of, score_for_prefill
from nsa_kernels.selection.prefill_topk import topk

from .launcher import Launch, Launcher

ESTIMATE_BYTES = 64 << 20
"""The cap on prefill's block scores, unless a single query block needs more."""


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
    """Chooses blocks for up to `lists` query blocks of prompt tokens."""

    def __init__(
        self, launcher: Launcher, layer: LayerSpec, rule: TopK, max_len: int, lists: int
    ) -> None:
        self._launcher, self._rule, self._lists = launcher, rule, lists
        # A multiple of 16, like any other, so that Triton compiles nothing new for this capacity.
        self._shape = lists, layer.kv_heads, triton.cdiv(rule.topk_at(max_len), 16) * 16
        parts = parts_of(layer.group, launcher.config("prompt_scan"))
        width = triton.cdiv(max_len, 16 * BLOCK_SIZE) * 16
        per_round = min(lists, max(1, ESTIMATE_BYTES // (4 * layer.kv_heads * parts * width)))
        self._estimates_shape = per_round, layer.kv_heads, parts, width

    def workspace_bytes(self) -> int:
        lists, kv_heads, capacity = self._shape
        return 4 * (math.prod(self._estimates_shape) + lists * kv_heads * (2 * capacity + 1))

    def select(self, scan: Launch, inputs: Inputs) -> BlockIndices:
        (config, work, _), (q, sketches, context, score_mod, counters) = scan, inputs
        indices = indices_per_query_block(
            self._rule, self._shape, PREFILL_QUERY_BLOCK.value, members=False, device=q.device
        )
        per_round, _, parts, width = self._estimates_shape
        workspace = q.new_empty(self._estimates_shape, dtype=torch.float32)
        estimates = Estimates(workspace, width, constant(parts))
        for lists in _rounds(self._lists, per_round):
            score_for_prefill(
                estimates, q, sketches, context, score_mod, indices, work, lists, config
            )
            topk(indices, estimates, context, work, lists, counters, self._launcher.config("topk"))
        return indices
