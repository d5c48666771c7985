"""Selection by sketches: its workspace, and its launches for decode and for prefill.

A workspace that follows the longest context could be huge, so each has a cap. Queries that do not
fit under it are taken in further *rounds*.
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
from nsa_kernels.common.kernel_config import KernelConfig
from nsa_kernels.common.launch import constant
from nsa_kernels.common.schedule import PREFILL_QUERY_BLOCK
from nsa_kernels.common.score_mod import ScoreMod
from nsa_kernels.common.tail import PARTS, TAIL_SCALARS
from nsa_kernels.selection.anchors import find_anchors
from nsa_kernels.selection.prefill_scores import Estimates, parts_of, score_for_prefill
from nsa_kernels.selection.prefill_topk import topk
from nsa_kernels.selection.token_scores import score_tokens
from nsa_kernels.selection.token_topk import list_best_tokens
from nsa_kernels.selection.tokens import BINS, TokenScores

from .launcher import Launch, Launcher

TOKEN_BYTES = 256 << 20
"""The cap on decode's scores, lists and tails, unless a single query needs more."""

ESTIMATE_BYTES = 64 << 20
"""The cap on prefill's block scores, unless a single query block needs more."""


class Inputs(NamedTuple):
    """What one layer selects from."""

    q: torch.Tensor
    sketches: Sketches
    context: Context
    score_mod: ScoreMod
    counters: torch.Tensor | None


class Round(NamedTuple):
    """What one round of `TokenSelector` made. The next round overwrites it."""

    lists: range
    indices: BlockIndices
    scores: TokenScores


def _rounds(lists: int, per_round: int) -> Iterator[range]:
    return (range(first, min(first + per_round, lists)) for first in range(0, lists, per_round))


class TokenSelector:
    """Chooses tokens for up to `lists` generating queries, `queries` of which share a scan."""

    def __init__(
        self,
        launcher: Launcher,
        layer: LayerSpec,
        rule: TopK,
        max_len: int,
        lists: int,
        queries: int,
        scan: KernelConfig,
    ) -> None:
        self._launcher, self._layer, self._lists, self._queries = launcher, layer, lists, queries
        self._rule = TopK(*map(constant, rule))
        self._width = triton.cdiv(max_len, BLOCK_SIZE) * BLOCK_SIZE + scan.keys  # a tile overruns
        self._capacity = min(rule.topk_at(max_len) * BLOCK_SIZE, self._width)
        tail_row = launcher.shape.value_dim + TAIL_SCALARS.value
        self._tail_size = PARTS.value * layer.group * tail_row
        # The slots, the positions for ALiBi, the tail, the anchors and `dropped` are of 4 bytes.
        numbers = 2 * self._capacity + self._tail_size + layer.group + 1
        self._list_bytes = layer.kv_heads * (self._width + 4 * numbers)
        self._per_round = min(lists, max(1, TOKEN_BYTES // self._list_bytes))

    def workspace_bytes(self, items: int) -> int:
        histograms = items * self._layer.kv_heads * self._queries * BINS.value * 4
        return self._per_round * self._list_bytes + histograms

    def rounds(self, scan: Launch, inputs: Inputs) -> Iterator[Round]:
        """Select for each round's queries in turn."""
        (config, work, _), (q, sketches, context, score_mod, counters) = scan, inputs

        def new(size: int, dtype: torch.dtype, rows: int = self._per_round) -> torch.Tensor:
            return q.new_empty((rows, self._layer.kv_heads, size), dtype=dtype)

        scores = TokenScores(
            anchors=new(self._layer.group, torch.float32),
            bins=new(self._width, torch.int8),
            histograms=new(self._queries * BINS.value, torch.int32, len(work.items)),
            width=self._width,
            queries=constant(self._queries),
            tile_blocks=constant(config.keys // BLOCK_SIZE),
        )
        indices = BlockIndices(
            blocks=None if score_mod.alibi_slopes is None else new(self._capacity, torch.int32),
            cache_blocks=new(self._capacity, torch.int32),
            members=None,
            dropped=new(1, torch.int32),
            tail=new(self._tail_size, torch.float32),
            capacity=self._capacity,
            rule=self._rule,
            query_block=constant(1),
        )
        anchor, compact = self._launcher.config("anchor"), self._launcher.config("compact")
        for lists in _rounds(self._lists, self._per_round):
            find_anchors(scores, indices, q, sketches, context, score_mod, work, lists, anchor)
            score_tokens(scores, q, sketches, context, score_mod, self._rule, work, lists, config)
            list_best_tokens(indices, scores, q, context, score_mod, work, lists, counters, compact)
            yield Round(lists, indices, scores)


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
