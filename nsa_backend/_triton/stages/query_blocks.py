"""What the stages share in which every query has blocks of its own.

Neighbouring queries form a *query block*, which attends to the union of their blocks, with a mask.
A stage takes either the short runs of queries or the long ones, as they differ in their configs.
"""

from typing import Any

import torch
import triton

from nsa_kernels.common.block_indices import MAX_QUERY_BLOCK, BlockIndices, TopK
from nsa_kernels.common.kernel_config import KernelConfig
from nsa_kernels.common.launch import constant
from nsa_kernels.common.work_list import UNBOUNDED
from nsa_kernels.configs.shipped import QUERY_BLOCK_ROWS, SHORT_ROWS, trained_rows
from nsa_kernels.scheduling.routing import LONG_RUNS, SHORT_RUNS, Routing, SplitParams
from nsa_kernels.scheduling.schedule import ScheduleRequest

from ..attention import Attention
from ..stage import Buffer, Call, Stage, Step, nbytes


def _query_block_size(group: int, short: bool) -> int:
    """How many queries share a list of blocks."""
    fit = (SHORT_ROWS if short else QUERY_BLOCK_ROWS) // triton.next_power_of_2(group)
    return min(max(fit, 1), MAX_QUERY_BLOCK)


def _longest_short_run(step: Step) -> int:
    return step.short_len(fit=_query_block_size(step.layer.group, short=True))


def kinds_of_run(step: Step) -> list[bool]:
    """True if the step may have short runs, and then False if it may have long ones."""
    short_len = _longest_short_run(step)
    return [True] * (short_len > 0) + [False] * (short_len < UNBOUNDED)


class QueryBlocks(Stage):
    """The lists of one kind of run, and `union`, the attention over them. A subclass fills them."""

    def __init__(self, step: Step, rule: TopK, short: bool) -> None:
        self._step, self._rule, self._short = step, rule, short
        self.size = size = _query_block_size(step.layer.group, short)
        self._members = size > 1  # whether a list says which queries keep each block
        lists = step.tokens // size + step.requests + 1
        if short and _longest_short_run(step) < UNBOUNDED:
            lists = step.requests
        self._lists = min(lists, step.tokens)
        self._max_blocks = triton.cdiv(step.max_len, 16 * rule.block) * 16

        # The longest list is of queries that share no block, or have only just begun to select.
        longest = max(size * rule.topk, (rule.selects_from + size - 2) // rule.block + 1)
        capacity = triton.cdiv(min(longest, self._max_blocks), 16) * 16
        self._blocks = Buffer((self._lists, step.layer.kv_heads, capacity), torch.int32)
        self._dropped = Buffer((self._lists, step.layer.kv_heads), torch.int32)
        self.union = self._attention("union", reach=capacity * rule.block, query_block=size)

    def route(self, routing: Routing) -> Routing:
        return routing._replace(short_len=_longest_short_run(self._step))

    def _config(self, variant: str) -> KernelConfig:
        return self._step.config(variant, trained_rows(variant, self._short))

    def _request(self, config: KernelConfig, target: int, **changes: Any) -> ScheduleRequest:
        """`changes` say how the launch's jobs and keys differ from those of plain attention."""
        takes, group = SHORT_RUNS if self._short else LONG_RUNS, self._step.layer.group
        params = SplitParams(takes.value, group, config.rows, config.keys, UNBOUNDED)
        params = params._replace(**changes)
        jobs = self._lists * triton.cdiv(self.size * group, params.rows)
        if not params.query_block and not self._short:
            jobs = self._step.packed_jobs(params.rows)
        return ScheduleRequest(params, jobs, target)

    def _attention(self, variant: str, **changes: Any) -> Attention:
        config = self._config(variant)
        request = self._request(config, self._step.items_to_fill(config), **changes)
        if self._short and "reach" in changes and 2 * request.max_jobs > request.target:
            request = request._replace(target=1)  # short jobs, too many to split: no merge
        return Attention(self._step, config, request)

    @property
    def _list_bytes(self) -> int:
        return nbytes(self._dropped, *[self._blocks] * (3 if self._members else 2))

    def _new_indices(self, call: Call) -> BlockIndices:
        return BlockIndices(
            blocks=self._blocks.new(call),
            cache_blocks=self._blocks.new(call),
            members=self._blocks.new(call) if self._members else None,
            dropped=self._dropped.new(call),
            capacity=self._blocks.shape[2],
            rule=TopK(*map(constant, self._rule)),
            query_block=constant(self.size),
        )

    def _in_blocks(self, call: Call) -> Call:
        """The call, with the rule's size of a block."""
        return call._replace(context=call.context._replace(block=constant(self._rule.block)))
