"""Exact attention for long runs of queries, on a 16-bit copy of their fp8 contexts.

The prefill loop would dequantize each key once for every tile of rows. The copy does it once.
"""

import torch
import triton

from nsa_kernels.cache.dequantize import PAGE, dequantize, place
from nsa_kernels.common.addressing import Context, paged
from nsa_kernels.scheduling.routing import COPIED_RUNS, Routing

from ..attention import AttentionStage, packed_attention
from ..stage import Buffer, Call, Step

_MOST_BYTES = 512 << 20  # of the copy: 128k tokens of 8 KV heads of 128
_MIN_QUERIES, _MIN_ROWS = 512, 2048  # of a run, so that its attention takes ten times the copying


def min_queries(group: int) -> int:
    """The shortest run of queries whose context is worth copying."""
    return max(_MIN_QUERIES, triton.cdiv(_MIN_ROWS, group))


class Dequantize(AttentionStage):
    """Launches `place` when planning, and then `dequantize`, `widened` and `merge`."""

    @staticmethod
    def is_needed(step: Step) -> bool:
        """A window is left out, since it reads only the end of a context."""
        batch, layer = step.batch, step.layer
        if not step.paged or batch.batch_invariant or layer.window is not None:
            return False
        is_fp8 = (layer.cache_bytes, layer.query_bytes) == (1, 2)
        return is_fp8 and batch.max_query_len >= min_queries(layer.group)

    def __init__(self, step: Step) -> None:
        self._step, layer = step, step.layer
        self.attention = packed_attention(step, "widened", COPIED_RUNS)

        page = Buffer((layer.kv_heads, PAGE.value, sum(layer.dims)), torch.int16)
        runs = min(step.requests, step.tokens // min_queries(layer.group))
        run_pages = max(1, triton.cdiv(step.max_len, PAGE.value))
        pages = max(1, min(runs * run_pages, _MOST_BYTES // page.nbytes))
        self._copy = page._replace(shape=(pages, *page.shape))
        self._limits = min_queries(layer.group), min(run_pages, pages), pages

    def route(self, routing: Routing) -> Routing:
        config = self._step.config("place")
        self.placement = place(routing.query_start, routing.seq_lens, *self._limits, config)
        return routing._replace(first_pages=self.placement.first_pages)

    @property
    def workspace_bytes(self) -> int:
        return self._copy.nbytes + self.attention.workspace_bytes

    def run(self, call: Call) -> None:
        self.attention.run(call._replace(context=self.copy_contexts(call)))

    def copy_contexts(self, call: Call) -> Context:
        """Copy the contexts that have a place. The others' rows of its block table are not set."""
        step, context, table = self._step, call.context, self.placement.block_table
        pool = self._copy.new(call).view(call.q.dtype).transpose(1, 2)[:, :, None, :, :, None]
        k, v = pool.split(list(step.layer.dims), dim=4)
        copy = context._replace(
            k=paged(k, context.k.scale),
            v=paged(v, context.v.scale),
            block_table=table,
            table_stride=table.stride(0),
        )
        dequantize(copy, context, self.placement, step.batch.seq_lens, step.config("dequantize"))
        return copy
