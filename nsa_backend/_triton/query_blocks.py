"""Plans in which every query has blocks of its own.

Neighbouring queries form a *query block*, which attends to the union of their blocks, with a mask.
Short runs of queries (decode) and long ones (prefill) have query blocks and configs of their own.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
import triton

from nsa_backend._core.batch import BatchMetadata
from nsa_backend._core.cache import PagedKVCache
from nsa_backend._core.layer_spec import LayerSpec
from nsa_kernels.attention.output import Output
from nsa_kernels.common import schedule
from nsa_kernels.common.addressing import Context, Paged, rows
from nsa_kernels.common.block_indices import (
    MAX_QUERY_BLOCK,
    BlockIndices,
    TopK,
    indices_per_query_block,
)
from nsa_kernels.common.gpus import Gpu, gpu_of
from nsa_kernels.common.kernel_config import KernelConfig
from nsa_kernels.common.launch import constant
from nsa_kernels.common.schedule import DECODE, PREFILL, Batch, ScheduleRequest, SplitParams
from nsa_kernels.common.score_mod import ScoreMod
from nsa_kernels.common.shipped import QUERY_BLOCK_ROWS, SHORT_ROWS, trained_rows
from nsa_kernels.common.work_list import UNBOUNDED
from nsa_kernels.selection.union import union
from nsa_kernels.variants import VARIANTS

from .launcher import Launch, Launcher, mask_of, natural_lse, packed_jobs, target_work_items

SCORE_BYTES = 256 << 20
"""The cap on the workspace for block scores, unless one program for each KV head needs more."""


def query_block_size(group: int, short: bool) -> int:
    """How many queries share a list of blocks."""
    fit = (SHORT_ROWS if short else QUERY_BLOCK_ROWS) // triton.next_power_of_2(group)
    return min(max(fit, 1), MAX_QUERY_BLOCK)


def padded_blocks(tokens: int, rule: TopK) -> int:
    return triton.cdiv(tokens, 16 * rule.block) * 16


def list_capacity(rule: TopK, queries: int, max_blocks: int) -> int:
    """The longest list: of queries that share no block, or that have only just begun to select."""
    longest = max(queries * rule.topk, (rule.selects_from + queries - 2) // rule.block + 1)
    return triton.cdiv(min(longest, max_blocks), 16) * 16


def score_target(
    gpu: Gpu, config: KernelConfig, kv_heads: int, queries: int, max_blocks: int
) -> int:
    """How many scoring work items fill the GPU, if `SCORE_BYTES` has two slots for each."""
    affordable = SCORE_BYTES // (2 * kv_heads * queries * max_blocks * 4)
    return max(1, min(target_work_items(gpu, config, kv_heads), affordable))


class Runs(NamedTuple):
    """The short runs of queries in a step, or the long ones."""

    short: bool
    query_block: int  # its size
    max_query_blocks: int
    launches: dict[str, Launch]  # by kernel variant


Splitter = Callable[[Runs, SplitParams], SplitParams]
"""Adapts the split parameters of plain attention to the keys that one variant walks."""


class QueryBlockPlan:
    """The work lists of one step, for each length of run and each of some kernel variants."""

    def __init__(
        self,
        batch: BatchMetadata,
        layer: LayerSpec,
        tokens: int,
        rule: TopK,
        variants: Mapping[str, Splitter],
    ) -> None:
        assert batch.block_table is not None
        self._layer, self._rule, self._table = layer, rule, batch.block_table
        self._launcher = Launcher(gpu_of(self._table.device), layer)
        self._max_blocks = padded_blocks(self._table.shape[1] * layer.page_size, rule)
        self._causal = mask_of(batch, window=None)

        # A kind of run that is surely absent is left out, and the other then takes every request.
        requests = len(batch.seq_lens)
        short_len, has_short, has_long = query_block_size(layer.group, short=True), True, True
        if batch.max_query_len <= short_len:
            short_len, has_long = UNBOUNDED, False
        elif requests == 1:
            short_len, has_short = 0, False

        self.runs, stages, schedule_requests = [], [], []
        for short in [True] * has_short + [False] * has_long:
            size = query_block_size(layer.group, short)
            count = requests if short and has_long else tokens // size + requests + 1
            self.runs.append(runs := Runs(short, size, min(count, tokens), {}))
            for variant, split in variants.items():
                config = self._launcher.config(variant, trained_rows(variant, short))
                stage = DECODE if short else PREFILL
                plain = SplitParams(stage.value, layer.group, config.rows, config.keys, UNBOUNDED)
                stages.append((runs, variant, config))
                schedule_requests.append(
                    self._schedule_request(
                        runs, variant, config, split(runs, plain), tokens, requests
                    )
                )
        work_lists = schedule.plan(
            Batch(batch.query_start, batch.seq_lens, generating=None, spared=None),
            tokens,
            schedule_requests,
            short_len,
            generating_len=0,
            config=self._launcher.config("plan"),
        )
        for (runs, variant, config), work in zip(stages, work_lists, strict=True):
            runs.launches[variant] = Launch(config, work)

    def _schedule_request(
        self,
        runs: Runs,
        variant: str,
        config: KernelConfig,
        params: SplitParams,
        tokens: int,
        requests: int,
    ) -> ScheduleRequest:
        gpu, group, kv_heads = self._launcher.gpu, self._layer.group, self._layer.kv_heads
        jobs = runs.max_query_blocks * triton.cdiv(runs.query_block * group, params.rows)
        if not params.query_block and not runs.short:
            jobs = packed_jobs(tokens, requests, group, params.rows)
        items = target_work_items(gpu, config, kv_heads)
        if VARIANTS[variant].kernel == "score":
            items = score_target(gpu, config, kv_heads, runs.query_block, self._max_blocks)
        elif VARIANTS[variant].reads is None or (
            runs.short and params.reach < UNBOUNDED and 2 * jobs > items
        ):
            items = 1  # jobs of one short length, and too many to split: this saves the merge
        return ScheduleRequest(params, jobs, items)

    def _split_selected(self, runs: Runs, plain: SplitParams) -> SplitParams:
        """Attention over a query block's list reaches as many keys as the list can hold."""
        blocks = list_capacity(self._rule, runs.query_block, self._max_blocks)
        return plain._replace(reach=blocks * self._rule.block, query_block=runs.query_block)

    def _context(self, kv: tuple[Paged, Paged], means_per_key: int = 0) -> Context:
        table, group, block = self._table, constant(self._layer.group), constant(self._rule.block)
        return Context(*kv, table, table.stride(0), group, block, constant(means_per_key))

    def _new_indices(self, runs: Runs, members: bool) -> BlockIndices:
        rule, size = self._rule, runs.query_block
        capacity = list_capacity(rule, size, self._max_blocks)
        shape = runs.max_query_blocks, self._layer.kv_heads, capacity
        return indices_per_query_block(rule, shape, size, members, self._table.device)


class GivenPlan(QueryBlockPlan):
    """Attention over blocks that the caller chose."""

    def __init__(self, batch: BatchMetadata, layer: LayerSpec, tokens: int, rule: TopK) -> None:
        variants = {"unite": self._split_whole, "union": self._split_selected}
        super().__init__(batch, layer, tokens, rule, variants)

    def _split_whole(self, runs: Runs, plain: SplitParams) -> SplitParams:
        """Taking the union is one job for each query block, with no keys to split."""
        size = runs.query_block
        return plain._replace(rows=size * plain.group, keys=1, reach=1, query_block=size)

    def run(
        self,
        out: torch.Tensor,
        q: torch.Tensor,
        cache: PagedKVCache,
        score_mod: ScoreMod,
        sparse_count: None = None,
        *,
        block_indices: torch.Tensor,
    ) -> torch.Tensor:
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        attend, context = self._launcher.attend, self._context(cache._paged)
        output = Output(rows(out), lse)
        for runs in self.runs:
            indices, unite = self._new_indices(runs, members=True), runs.launches["unite"]
            union(indices, block_indices, context, unite.work, unite.config)
            attend(runs.launches["union"], output, q, context, self._causal, score_mod, indices)
        return natural_lse(lse)
