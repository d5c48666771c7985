"""The Triton path: plan a step once, then launch its stages for each layer."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from nsa_kernels import configs, worklist
from nsa_kernels.addressing import Context
from nsa_kernels.attend import attend
from nsa_kernels.gpus import Gpu, gpu_of
from nsa_kernels.merge import Partials, merge
from nsa_kernels.scan import scan
from nsa_kernels.softmax import Logits
from nsa_kernels.tiles import Need, Shape, Tile
from nsa_kernels.topk import Estimates, Selection, topk
from nsa_kernels.visibility import Visibility
from nsa_kernels.worklist import DECODE, PREFILL, SCAN, UNBOUNDED, Batch, Cut, WorkList

from ._cache import PagedKVCache
from ._config import BLOCK_SIZE, SparseConfig
from ._step import Step
from ._tuning import tile_for

ESTIMATE_BYTES = 64 << 20
"""The cap on the scratch for block scores, unless a single query needs more."""


class _Stage(NamedTuple):
    tile: Tile
    work: WorkList


def _target(gpu: Gpu, tile: Tile, kv_heads: int) -> int:
    """How many items fill the GPU."""
    return max(1, gpu.units * tile.per_unit // kv_heads)


def _partial_rows(gpu: Gpu, tile: Tile, kv_heads: int) -> int:
    return _target(gpu, tile, kv_heads) * kv_heads * tile.rows


def _round_size(heads: int, max_blocks: int, queries: int) -> tuple[int, int]:
    """How many queries one round of scoring takes, and the width of a row of their scores."""
    width = triton.cdiv(max_blocks, 16) * 16
    return min(queries, max(1, ESTIMATE_BYTES // (4 * heads * width))), width


def shape_of(cache: PagedKVCache, query_bytes: int) -> Shape:
    return configs.shape_of((cache.head_dim, cache.v_head_dim), query_bytes, cache.dtype.itemsize)


def scratch_bytes(
    gpu: Gpu,
    shape: Shape,
    heads: int,
    kv_heads: int,
    sparse: SparseConfig | None,
    queries: int,
    max_len: int,
) -> int:
    """A bound on the scratch of one call with that many generating queries, work lists aside."""
    needs = [Need("prefill", shape), Need("invariant", shape)]
    needs += [Need(_short_role(sparse), shape, rows) for rows in configs.decode_rows(shape)]
    size = max(_partial_rows(gpu, tile_for(gpu, need), kv_heads) for need in needs)
    size *= shape.value_dim + 1
    if sparse is not None:
        per_round, width = _round_size(heads, triton.cdiv(max_len, BLOCK_SIZE), queries)
        size = max(size, per_round * heads * width)
        size += 2 * queries * kv_heads * sparse.budget // BLOCK_SIZE
    return 4 * size


def _short_role(sparse: SparseConfig | None) -> str:
    return "decode" if sparse is None else "selection"


def _visibility(step: Step) -> Visibility:
    by_request = step.causal if isinstance(step.causal, torch.Tensor) else None
    window, causal = tl.constexpr(step.window or 0), tl.constexpr(step.causal is True)
    return Visibility(window, causal, by_request, step.spans, tl.constexpr(step.spans_in_window))


def _cut(gpu: Gpu, step: Step, group: int, kv_heads: int, stage: tl.constexpr, tile: Tile) -> Cut:
    return Cut(
        stage=stage.value,
        group=group,
        rows=tile.rows,
        keys=tile.keys,
        reach=min((step.window or UNBOUNDED) + tile.rows // group, UNBOUNDED),
        budget=step.sparse.budget if step.sparse else 0,
        selects_from=step.sparse._rule.selects_from if step.sparse else 0,
        target=_target(gpu, tile, kv_heads),
    )


class KernelPlan:
    """The work lists of one step. Making them reads nothing back from the device.

    It serves every layer whose q and cache are shaped like those that it was made with.
    """

    def __init__(self, step: Step, q: torch.Tensor, cache: PagedKVCache) -> None:
        tokens, heads, _ = q.shape
        requests, group, sparse = step.seq_lens.shape[0], heads // cache.kv_heads, step.sparse
        self._gpu, self._shape = gpu_of(q.device), shape_of(cache, q.itemsize)
        self._step, self._visibility, self._group = step, _visibility(step), tl.constexpr(group)
        self._selecting = min(tokens, requests * step.generating_len) if sparse else 0

        # Runs of queries that fit one decode tile are short. A stage that would surely be empty
        # is left out, and the other then takes every request.
        rows = configs.holding(step.generating_len * group, configs.decode_rows(self._shape))
        short_len = max(1, rows // group)
        if step.batch_invariant:
            short_len = 0
        elif step.max_query_len <= short_len:
            short_len = UNBOUNDED
        elif requests == 1 and sparse is None:
            short_len = 0

        wanted = list(self._stages(rows, short_len, tokens))
        cuts = {
            _cut(self._gpu, step, group, cache.kv_heads, kind, tile): jobs
            for kind, tile, jobs in wanted
        }
        batch = Batch(step.query_start, step.seq_lens, step.generating if sparse else None)
        sizes = short_len, step.generating_len
        lists = worklist.plan(batch, tokens, cuts, *sizes, self._tile("plan"))
        stages = {
            kind: _Stage(tile, work) for (kind, tile, _), work in zip(wanted, lists, strict=True)
        }
        self._prefill, self._decode, self._scan = map(stages.get, (PREFILL, DECODE, SCAN))

    def _tile(self, role: str, rows: int = 0) -> Tile:
        return tile_for(self._gpu, Need(role, self._shape, rows))

    def _stages(
        self, short_rows: int, short_len: int, tokens: int
    ) -> Iterator[tuple[tl.constexpr, Tile, int]]:
        """Each stage that may have work, with its tile and a bound on its jobs."""
        step, group, requests = self._step, self._group.value, len(self._step.seq_lens)

        def packed_jobs(rows: int) -> int:
            return tokens * group // rows + requests + 1

        if short_len < UNBOUNDED:
            tile = self._tile("invariant" if step.batch_invariant else "prefill")
            yield PREFILL, tile, packed_jobs(tile.rows)
        if short_len > 0:
            per_query = triton.cdiv(group, short_rows)
            exact = requests * per_query if short_len < UNBOUNDED else packed_jobs(short_rows)
            jobs = min(exact + self._selecting * per_query, tokens * per_query)
            yield DECODE, self._tile(_short_role(step.sparse), short_rows), jobs
        if step.sparse is not None:
            rows = configs.holding(group, configs.scan_rows(self._gpu))
            yield SCAN, self._tile("scan", rows), self._selecting * triton.cdiv(group, rows)

    def run(
        self,
        out: torch.Tensor,
        q: torch.Tensor,
        cache: PagedKVCache,
        logits: Logits,
        sparse_count: torch.Tensor | None = None,
        gates: torch.Tensor | None = None,
    ) -> None:
        context = self._context(cache)
        if self._decode is not None:
            selection = self.select(q, cache, logits, sparse_count) if self._scan else None
            self._attend(self._decode, out, q, context, logits, selection)
        if self._prefill is not None:
            self._attend(self._prefill, out, q, context, logits, None)

    def select(
        self,
        q: torch.Tensor,
        cache: PagedKVCache,
        logits: Logits,
        sparse_count: torch.Tensor | None = None,
    ) -> Selection:
        """Score and choose blocks for the queries that select, in the order of the batch."""
        sparse, table, heads = self._step.sparse, self._step.block_table, q.shape[1]
        assert sparse is not None and table is not None and self._scan is not None
        tile, work = self._scan
        count = sparse.budget // BLOCK_SIZE
        shape = (self._selecting, cache.kv_heads, count)
        lists = (q.new_empty(shape, dtype=torch.int32) for _ in range(2))
        selection = Selection(
            *lists, *map(tl.constexpr, (count, sparse._rule.sink_blocks, sparse.local))
        )

        max_blocks = table.shape[1] * cache.page_size // BLOCK_SIZE
        per_round, width = _round_size(heads, max_blocks, self._selecting)
        estimates = Estimates(q.new_empty((per_round, heads, width), dtype=torch.float32), width)
        context = self._context(cache)
        for first in range(0, self._selecting, per_round):
            queries = range(first, min(first + per_round, self._selecting))
            scan(estimates, q, cache._sketches, context, logits, selection, work, queries, tile)
            topk(selection, estimates, context, work, queries, sparse_count, self._tile("topk"))
        return selection

    def _context(self, cache: PagedKVCache) -> Context:
        table = self._step.block_table
        stride = 0 if table is None else table.stride(0)
        return Context(*cache._paged, table, stride, self._group)

    def _attend(
        self,
        stage: _Stage,
        out: torch.Tensor,
        q: torch.Tensor,
        context: Context,
        logits: Logits,
        selection: Selection | None,
    ) -> None:
        rows = _partial_rows(self._gpu, stage.tile, context.k.heads.value)
        partials = Partials(
            q.new_empty((rows, context.v.padded_dim.value), dtype=torch.float32),
            q.new_empty(rows, dtype=torch.float32),
        )
        tile, work = stage
        attend(out, q, context, self._visibility, logits, selection, work, partials, tile)
        if len(work.finishers):
            merge(out, partials, context, work, tile.rows, self._tile("merge"))
