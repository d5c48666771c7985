"""Sparse prefill, for long runs of queries. `draw_rule.py` has the rule.

Those of a run's query blocks that do not draw attend exactly, in the same launch.
"""

import torch
import triton

from nsa_backend._core.summary import BLOCK_SIZE
from nsa_kernels.common.block_indices import BlockIndices
from nsa_kernels.common.counters import PREFILL_MASS
from nsa_kernels.common.draw_rule import QUERY_BLOCK, SAMPLED_QUERIES, DrawRule
from nsa_kernels.common.launch import constant
from nsa_kernels.scheduling.routing import DRAWING_BLOCKS, LONG_RUNS, Routing
from nsa_kernels.scheduling.schedule import ScheduleRequest
from nsa_kernels.selection.prefill_draw import draw_blocks
from nsa_kernels.selection.prefill_scan import Weights, parts_of, weigh_blocks
from nsa_kernels.selection.prefill_totals import find_prefill_totals
from nsa_kernels.selection.totals import SUMS
from nsa_kernels.variants import PROMPT_END_LEN

from ..attention import Attention, split_params
from ..stage import Buffer, Call, Launch, Stage, Step, nbytes

WEIGHT_BYTES = 64 << 20
"""The cap on the blocks' weights. Query blocks that do not fit are taken in further passes."""


class SparsePrefill(Stage):
    """Launches `prompt_total`, `prompt_scan` and `prompt_draw`, then `sparse_prefill`, `merge`."""

    @staticmethod
    def is_needed(step: Step) -> bool:
        return step.batch.max_query_len > PROMPT_END_LEN

    def __init__(self, step: Step, rule: DrawRule) -> None:
        self._step, self._rule = step, rule
        group, kv_heads = step.layer.group, step.layer.kv_heads
        # The exact end of each chunk is no shorter than what rounds its query blocks up.
        lists = step.tokens // min(QUERY_BLOCK.value, PROMPT_END_LEN) + 1

        config = step.config("prompt_scan")
        parts = parts_of(group, config)
        params = split_params(step, DRAWING_BLOCKS, config, rows=QUERY_BLOCK.value * group)
        self.scan = Launch(
            config, ScheduleRequest(params, lists, step.items_to_fill(config, parts))
        )

        config = step.config("sparse_prefill")
        params = split_params(step, LONG_RUNS, config, budget=rule.budget, share=rule.share)
        jobs, target = step.packed_jobs(config.rows) + lists, step.items_to_fill(config)
        self.attention = Attention(step, config, ScheduleRequest(params, jobs, target))

        # The scan stores whole tiles. With a multiple of 16, no width compiles anything new.
        unit = max(16, self.scan.config.keys // BLOCK_SIZE)
        blocks = triton.cdiv(step.max_len, unit * BLOCK_SIZE) * unit
        self._blocks = Buffer((lists, kv_heads, blocks), torch.int32)
        self._dropped = Buffer((lists, kv_heads), torch.int32)
        self._sums = Buffer((lists, kv_heads, SAMPLED_QUERIES.value * group, SUMS.value))
        weights = Buffer((kv_heads, parts, blocks))
        per_pass = min(lists, max(1, WEIGHT_BYTES // weights.nbytes))
        self._weights = Buffer((per_pass, *weights.shape))

    def route(self, routing: Routing) -> Routing:
        return routing._replace(prompts_from=self._rule.selects_from)

    @property
    def scheduled(self) -> list[Launch]:
        return [self.scan, self.attention]

    @property
    def workspace_bytes(self) -> int:
        drawing, attending = nbytes(self._sums, self._weights), self.attention.workspace_bytes
        return nbytes(self._blocks, self._blocks, self._dropped) + max(drawing, attending)

    def run(self, call: Call) -> None:
        indices = self.draw(call)
        if call.counts_everything:
            out = call.out._replace(counters=call.counters, histogram=PREFILL_MASS)
            call = call._replace(out=out)
        self.attention.run(call, indices)

    def draw(self, call: Call) -> BlockIndices:
        """Draw the blocks of each query block."""
        (lists, _, capacity), (per_pass, _, parts, _) = self._blocks.shape, self._weights.shape
        tensors = self._blocks.new(call), self._blocks.new(call), None, self._dropped.new(call)
        indices = BlockIndices(*tensors, capacity, rule=None, query_block=QUERY_BLOCK)
        sums, weights = (
            self._sums.new(call),
            Weights(self._weights.new(call), capacity, constant(parts)),
        )

        _, q, cache, context, _, score_mod, counters, _ = call
        rule, work = DrawRule(*map(constant, self._rule)), self.scan.work
        total, drawing = map(self._step.config, ("prompt_total", "prompt_draw"))
        find_prefill_totals(sums, q, context, score_mod, rule, work, total)
        scored = weights, sums, q, cache.summary_view, context, score_mod, rule, work
        for first in range(0, lists, per_pass):
            in_pass = range(first, min(first + per_pass, lists))
            weigh_blocks(*scored, in_pass, self.scan.config)
            draw_blocks(indices, weights, context, rule, work, in_pass, counters, drawing)
        return indices
