"""The Triton path for dense checkpoints: plan a step once, then launch it for each layer."""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl

from nsa_kernels import configs, worklist
from nsa_kernels.addressing import Context, rows
from nsa_kernels.gpus import Gpu, gpu_of
from nsa_kernels.lists import EVERY_BLOCK, Selection, full_lists
from nsa_kernels.output import Output
from nsa_kernels.scan import scan
from nsa_kernels.sketch import BLOCK
from nsa_kernels.softmax import Logits
from nsa_kernels.tiles import Need, Shape, Tile
from nsa_kernels.topk import Estimates, topk
from nsa_kernels.worklist import DECODE, PREFILL, SCAN, UNBOUNDED, Batch, Cut

from ._cache import PagedKVCache
from ._config import BLOCK_SIZE, AnyConfig, SparseConfig
from ._stages import Launcher, Stage, partial_rows, shape_of, target, visibility
from ._step import Step
from ._tuning import tile_for

ESTIMATE_BYTES = 64 << 20
"""The cap on the scratch for block scores, unless a single query needs more."""


def _round_size(heads: int, max_blocks: int, queries: int) -> tuple[int, int]:
    """How many queries one round of scoring takes, and the width of a row of their scores."""
    width = triton.cdiv(max_blocks, 16) * 16
    return min(queries, max(1, ESTIMATE_BYTES // (4 * heads * width))), width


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
    size = max(partial_rows(gpu, tile_for(gpu, need), kv_heads) for need in needs)
    size *= shape.value_dim + 1
    if sparse is not None:
        per_round, width = _round_size(heads, triton.cdiv(max_len, BLOCK_SIZE), queries)
        size = max(size, per_round * heads * width)
        size += 2 * queries * kv_heads * sparse.budget // BLOCK_SIZE
    return 4 * size


def _short_role(sparse: AnyConfig | None) -> str:
    return "decode" if sparse is None else "selection"


def _cut(gpu: Gpu, step: Step, group: int, kv_heads: int, stage: tl.constexpr, tile: Tile) -> Cut:
    return Cut(
        stage=stage.value,
        group=group,
        rows=tile.rows,
        keys=tile.keys,
        reach=min((step.window or UNBOUNDED) + tile.rows // group, UNBOUNDED),
        budget=step.sparse._rule.kept * BLOCK_SIZE if step.sparse else 0,
        selects_from=step.sparse._rule.selects_from if step.sparse else 0,
        target=target(gpu, tile, kv_heads),
    )


class KernelPlan:
    """The work lists of one step. Making them reads nothing back from the device.

    It serves every layer whose q and cache are shaped like those that it was made with.
    """

    def __init__(self, step: Step, q: torch.Tensor, cache: PagedKVCache) -> None:
        tokens, heads, _ = q.shape
        requests, group, sparse = step.seq_lens.shape[0], heads // cache.kv_heads, step.sparse
        gpu, shape = self._launcher = Launcher(gpu_of(q.device), shape_of(cache, q.itemsize))
        self._step, self._visibility, self._group = step, visibility(step), tl.constexpr(group)
        self._selecting = min(tokens, requests * step.generating_len) if sparse else 0

        # Runs of queries that fit one decode tile are short. A stage that would surely be empty
        # is left out, and the other then takes every request.
        short_rows = configs.holding(step.generating_len * group, configs.decode_rows(shape))
        short_len = max(1, short_rows // group)
        if step.batch_invariant:
            short_len = 0
        elif step.max_query_len <= short_len:
            short_len = UNBOUNDED
        elif requests == 1 and sparse is None:
            short_len = 0

        wanted = list(self._stages(short_rows, short_len, tokens))
        cuts = [
            (_cut(gpu, step, group, cache.kv_heads, kind, tile), jobs)
            for kind, tile, jobs in wanted
        ]
        batch = Batch(step.query_start, step.seq_lens, step.generating if sparse else None)
        sizes = short_len, step.generating_len
        lists = worklist.plan(batch, tokens, cuts, *sizes, self._launcher.tile("plan"))
        stages = {
            kind: Stage(tile, work) for (kind, tile, _), work in zip(wanted, lists, strict=True)
        }
        self._prefill, self._decode, self._scan = map(stages.get, (PREFILL, DECODE, SCAN))

    def _stages(
        self, short_rows: int, short_len: int, tokens: int
    ) -> Iterator[tuple[tl.constexpr, Tile, int]]:
        """Each stage that may have work, with its tile and a bound on its jobs."""
        step, group, requests = self._step, self._group.value, len(self._step.seq_lens)

        def packed_jobs(rows: int) -> int:
            return tokens * group // rows + requests + 1

        if short_len < UNBOUNDED:
            tile = self._launcher.tile("invariant" if step.batch_invariant else "prefill")
            yield PREFILL, tile, packed_jobs(tile.rows)
        if short_len > 0:
            per_query = triton.cdiv(group, short_rows)
            exact = requests * per_query if short_len < UNBOUNDED else packed_jobs(short_rows)
            jobs = min(exact + self._selecting * per_query, tokens * per_query)
            yield DECODE, self._launcher.tile(_short_role(step.sparse), short_rows), jobs
        if step.sparse is not None:
            lanes = configs.holding(group, configs.scan_rows(self._launcher.gpu))
            yield (
                SCAN,
                self._launcher.tile("scan", lanes),
                self._selecting * triton.cdiv(group, lanes),
            )

    def run(
        self,
        out: torch.Tensor,
        q: torch.Tensor,
        cache: PagedKVCache,
        logits: Logits,
        sparse_count: torch.Tensor | None = None,
        gates: torch.Tensor | None = None,
    ) -> None:
        arguments = Output(rows(out)), q, self._context(cache), self._visibility, logits
        if self._decode is not None:
            selection = self.select(q, cache, logits, sparse_count) if self._scan else EVERY_BLOCK
            self._launcher.attend(self._decode, *arguments, selection)
        if self._prefill is not None:
            self._launcher.attend(self._prefill, *arguments)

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
        selection = full_lists(sparse._rule, self._selecting, cache.kv_heads, q.device)

        max_blocks = table.shape[1] * cache.page_size // BLOCK_SIZE
        per_round, width = _round_size(heads, max_blocks, self._selecting)
        estimates = Estimates(q.new_empty((per_round, heads, width), dtype=torch.float32), width)
        context = self._context(cache)
        for first in range(0, self._selecting, per_round):
            queries = range(first, min(first + per_round, self._selecting))
            scan(estimates, q, cache._sketches, context, logits, selection, work, queries, tile)
            topk(
                selection,
                estimates,
                context,
                work,
                queries,
                sparse_count,
                self._launcher.tile("topk"),
            )
        return selection

    def _context(self, cache: PagedKVCache) -> Context:
        table = self._step.block_table
        stride = 0 if table is None else table.stride(0)
        return Context(*cache._paged, table, stride, self._group, BLOCK)
