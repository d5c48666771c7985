"""The launch that most stages make: attention with split-KV, and the merge of its splits."""

from typing import Any

import triton.language as tl

from nsa_kernels.attention.attend import attend
from nsa_kernels.attention.merge import Partials, merge
from nsa_kernels.common.block_indices import EVERY_BLOCK, BlockIndices
from nsa_kernels.common.kernel_config import KernelConfig
from nsa_kernels.common.work_list import UNBOUNDED
from nsa_kernels.scheduling.routing import SplitParams
from nsa_kernels.scheduling.schedule import ScheduleRequest

from .stage import Buffer, Call, Launch, Stage, Step, nbytes


def split_params(
    step: Step, takes: tl.constexpr, config: KernelConfig, rows: int = 0, **more: Any
) -> SplitParams:
    """How to cut the queries that a launch `takes` into jobs of `rows`, by default a tile's."""
    rows, group = rows or config.rows, step.layer.group
    reach = min((step.layer.window or UNBOUNDED) + rows // group, UNBOUNDED)
    return SplitParams(takes.value, group, rows, config.keys, reach, **more)


class SplitLaunch(Launch):
    """A launch whose KV splits leave partial results, with room for that many `items` of those.

    By default that is the most that the request's split jobs can have.
    """

    def __init__(
        self, step: Step, config: KernelConfig, request: ScheduleRequest, items: int = 0
    ) -> None:
        super().__init__(config, request)
        self._step, rows = step, (items or request.max_partials) * step.layer.kv_heads * config.rows
        self._results, self._per_row = Buffer((rows, step.shape.value_dim)), Buffer((rows,))

    @property
    def workspace_bytes(self) -> int:
        return nbytes(self._results, self._per_row, self._per_row)

    def new_partials(self, call: Call) -> Partials:
        return Partials(
            results=None if call.out.rows is None else self._results.new(call),
            lse=self._per_row.new(call),
            dropped=None if call.out.counters is None else self._per_row.new(call),
        )


class Attention(SplitLaunch):
    """A launch of the attention kernel."""

    def run(self, call: Call, indices: BlockIndices = EVERY_BLOCK) -> None:
        """Attend, and then merge the KV splits."""
        partials = self.new_partials(call)
        self.attend(call, partials, indices)
        if len(self.work.merge_items):
            merging = self._step.config("merge")
            merge(call.out, partials, call.context, self.work, self.config.rows, merging)

    def attend(
        self, call: Call, partials: Partials, indices: BlockIndices = EVERY_BLOCK, **more: Any
    ) -> None:
        out, q, _, context, mask, score_mod, *_ = call
        attend(out, q, context, mask, score_mod, indices, self.work, partials, self.config, **more)


def packed_attention(step: Step, variant: str, takes: tl.constexpr) -> Attention:
    """Attention for long runs of queries, whose rows are packed into tiles."""
    config = step.config(variant)
    params = split_params(step, takes, config, fills_waves=not step.batch.batch_invariant)
    jobs = step.packed_jobs(config.rows)
    return Attention(step, config, ScheduleRequest(params, jobs, step.items_to_fill(config)))


class AttentionStage(Stage):
    """A stage that is one such launch. Its constructor makes `attention`."""

    attention: Attention

    @property
    def scheduled(self) -> list[Launch]:
        return [self.attention]

    @property
    def workspace_bytes(self) -> int:
        return self.attention.workspace_bytes

    def run(self, call: Call) -> None:
        self.attention.run(call)
