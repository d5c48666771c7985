"""The plan for dense checkpoints: exact attention, or selection by sketches.

    decode   [total -> draw -> merge]  decode -> merge
    prefill  [the draw of blocks ->] prefill or sparse_prefill -> merge  [prefill -> merge]

Those are the names of kernel variants. The steps in brackets run only where queries select. The
last of them is for the end of each chunk, which is exact. Sparse decode is in `draws.py`. A step
of several requests also looks for the prefixes that they share, in `prefixes.py`. Exact prefill
from an fp8 cache may run on a 16-bit copy, in `widening.py`.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl

from nsa_backend._core.batch import BatchMetadata
from nsa_backend._core.cache import PagedKVCache
from nsa_backend._core.layer_spec import LayerSpec, Limits
from nsa_kernels.attention.output import Output
from nsa_kernels.cache.sketch import BLOCK
from nsa_kernels.common import schedule, shipped
from nsa_kernels.common.addressing import Context, rows
from nsa_kernels.common.block_indices import EVERY_BLOCK, BlockIndices
from nsa_kernels.common.counters import PREFILL_MASS
from nsa_kernels.common.draw_rule import QUERY_BLOCK, DrawRule
from nsa_kernels.common.gpus import Gpu, gpu_of
from nsa_kernels.common.kernel_config import KernelConfig
from nsa_kernels.common.launch import constant
from nsa_kernels.common.prefixes import NO_PREFIXES
from nsa_kernels.common.schedule import (
    DECODE,
    DRAW,
    PREFILL,
    PREFILL_SCORE,
    PROMPT_END,
    SHARED,
    WIDENED,
    Batch,
    ScheduleRequest,
    SplitParams,
)
from nsa_kernels.common.score_mod import ScoreMod
from nsa_kernels.common.work_list import UNBOUNDED
from nsa_kernels.selection.prefill_scan import parts_of
from nsa_kernels.variants import PROMPT_END_LEN

from .draws import Drawing
from .launcher import (
    Launch,
    Launcher,
    decode_work_items,
    fork,
    mask_of,
    natural_lse,
    packed_jobs,
    target_work_items,
)
from .prefixes import Sharing, can_share, sharing_workspace
from .sketch import BlockSelector, Inputs
from .widening import Widening, can_widen, copy_bytes


def _most_query_blocks(tokens: int) -> int:
    """The exact end of each chunk is no shorter than what rounds its query blocks up."""
    return tokens // min(QUERY_BLOCK.value, PROMPT_END_LEN) + 1


def workspace_bytes(
    gpu: Gpu,
    layer: LayerSpec,
    limits: Limits,
    rule: DrawRule | None = None,
    prefill_rule: DrawRule | None = None,
) -> int:
    """A bound on the temporary memory of a `DensePlan`, work lists aside."""
    launcher, max_len = Launcher(gpu, layer), limits.max_len
    configs = list(map(launcher.config, ("prefill", "widened", "invariant", "sparse_prefill")))
    heights = shipped.row_choices(gpu, "decode", launcher.shape)

    partials = max(map(launcher.partials_size, configs))
    shared = sharing_workspace(launcher) if layer.window is None else 0
    for height in heights:
        decode = launcher.config("decode", height)
        items = decode_work_items(gpu, decode, layer.kv_heads, jobs=UNBOUNDED)
        partials = max(partials, launcher.partials_size(decode, items) + shared)
    row_lse = limits.tokens * layer.heads  # of a request's own keys

    others = [copy_bytes(layer, limits.tokens, max_len) if prefill_rule is None else 0]
    for longest in (1, 2, 4, 8, 16) if rule else ():  # each gives a job other sizes
        assert rule is not None
        drawing = Drawing(launcher, layer, rule, limits.generating, limits.generating, longest)
        others.append(drawing.workspace_bytes())
    if prefill_rule is not None:
        lists = _most_query_blocks(limits.tokens)
        selector = BlockSelector(launcher, layer, prefill_rule, max_len, lists)
        others.append(selector.workspace_bytes())
    return 4 * (partials + row_lse) + max(others)


class DensePlan:
    """One step of exact attention, or of selection by sketches.

    Args:
        rule: How generating queries select, or None if they are exact.
        prefill_rule: The same for query blocks of prompt tokens. It needs a `rule`.
    """

    def __init__(
        self,
        batch: BatchMetadata,
        layer: LayerSpec,
        tokens: int,
        rule: DrawRule | None = None,
        prefill_rule: DrawRule | None = None,
    ) -> None:
        requests, paged = len(batch.seq_lens), batch.block_table is not None
        self._batch, self._layer, self._rule = batch, layer, rule
        self._prefill_rule = prefill_rule if batch.max_query_len > PROMPT_END_LEN else None
        self._launcher = Launcher(gpu_of(batch.seq_lens.device), layer, paged)
        self._mask = mask_of(batch, layer.window, layer.spans_in_window)
        self.drawing = None
        if rule is not None:
            longest = batch.generating_len
            self.drawing = Drawing(self._launcher, layer, rule, requests, tokens, longest)
        self._query_blocks = _most_query_blocks(tokens)

        # Runs of queries that fit one decode tile are short. A stage that would surely be empty
        # is left out, and the other then takes every request.
        gpu, shape = self._launcher.gpu, self._launcher.shape
        short_rows = shipped.rows_holding(gpu, "decode", shape, batch.generating_len * layer.group)
        short_len = max(1, short_rows // layer.group)
        if batch.batch_invariant:
            short_len = 0
        elif batch.max_query_len <= short_len and self._prefill_rule is None:
            short_len = UNBOUNDED
        elif requests == 1:
            short_len = 0

        self._sharing = None
        if short_len and can_share(batch, layer):
            decode = self._launcher.config("decode", short_rows)
            self._sharing = Sharing(self._launcher, batch, layer, short_len, decode, rule)
        self._widening = None
        if self._prefill_rule is None and can_widen(batch, layer):
            self._widening = Widening(self._launcher, batch, layer, tokens)

        stages = list(self._stages(short_rows, short_len, tokens))
        flags = (batch.generating, batch.spared) if rule else (None, None)
        first_pages = self._widening.placement.first_pages if self._widening else None
        schedule_requests = [self._schedule_request(*stage) for stage in stages]
        work_lists = schedule.plan(
            Batch(batch.query_start, batch.seq_lens, *flags, first_pages),
            tokens,
            schedule_requests,
            short_len,
            batch.generating_len,
            config=self._launcher.config("plan"),
            prefixes=self._sharing.prefixes if self._sharing else NO_PREFIXES,
        )
        self.launches = {
            stage: Launch(config, work, request.target)
            for (stage, config, _), work, request in zip(
                stages, work_lists, schedule_requests, strict=True
            )
        }
        if self._prefill_rule is not None:
            assert batch.block_table is not None
            max_len = batch.block_table.shape[1] * layer.page_size
            self._block_selector = BlockSelector(
                self._launcher, layer, self._prefill_rule, max_len, self._query_blocks
            )

    def _stages(
        self, short_rows: int, short_len: int, tokens: int
    ) -> Iterator[tuple[tl.constexpr, KernelConfig, int]]:
        """Each stage that may have work, with its config and a bound on its jobs."""
        group, requests = self._layer.group, len(self._batch.seq_lens)
        config_of = self._launcher.config

        if self._prefill_rule is not None:
            yield PREFILL_SCORE, config_of("prompt_scan"), self._query_blocks
            config = config_of("sparse_prefill")
            yield (
                PREFILL,
                config,
                packed_jobs(tokens, requests, group, config.rows) + self._query_blocks,
            )
            config, chunks = config_of("prefill"), min(requests, tokens // PROMPT_END_LEN + 1)
            yield PROMPT_END, config, chunks * triton.cdiv(PROMPT_END_LEN * group, config.rows)
        elif short_len < UNBOUNDED:
            config = config_of("invariant" if self._batch.batch_invariant else "prefill")
            yield PREFILL, config, packed_jobs(tokens, requests, group, config.rows)
        if self._widening is not None:
            config = self._widening.config
            yield WIDENED, config, packed_jobs(tokens, requests, group, config.rows)
        if short_len > 0:
            per_query = triton.cdiv(group, short_rows)
            exact = (
                requests * per_query
                if short_len < UNBOUNDED
                else packed_jobs(tokens, requests, group, short_rows)
            )
            yield DECODE, config_of("decode", short_rows), min(exact, tokens * per_query)
        if self._sharing is not None:
            yield SHARED, self._sharing.config, self._sharing.max_jobs
        if self.drawing is not None:
            yield DRAW, self.drawing.config, self.drawing.max_jobs

    def _schedule_request(
        self, stage: tl.constexpr, config: KernelConfig, jobs: int
    ) -> ScheduleRequest:
        group, rule, rows, programs = self._layer.group, self._rule, config.rows, 1
        if stage == PREFILL_SCORE:  # a job is a query block, with several programs per KV head
            rows, programs = QUERY_BLOCK.value * group, parts_of(group, config)
        elif stage == DRAW:
            assert self.drawing is not None
            rows = self.drawing.job_rows
        own_rule = self._prefill_rule if stage == PREFILL else None
        params = SplitParams(
            stage=stage.value,
            group=group,
            rows=rows,
            keys=config.keys,
            reach=min((self._layer.window or UNBOUNDED) + rows // group, UNBOUNDED),
            budget=own_rule.budget if own_rule else 0,
            share=own_rule.share if own_rule else 0,
            selects_from=rule.selects_from if rule else 0,
            prompts_from=self._prefill_rule.selects_from if self._prefill_rule else 0,
        )
        gpu, kv_heads = self._launcher.gpu, self._layer.kv_heads
        if self.drawing is not None and stage == DRAW:
            return ScheduleRequest(params, jobs, self.drawing.target)
        if stage == DECODE:
            return ScheduleRequest(params, jobs, decode_work_items(gpu, config, kv_heads, jobs))
        return ScheduleRequest(params, jobs, target_work_items(gpu, config, kv_heads * programs))

    def run(
        self,
        out: torch.Tensor,
        q: torch.Tensor,
        cache: PagedKVCache,
        score_mod: ScoreMod,
        sparse_count: torch.Tensor | None = None,
    ) -> torch.Tensor | None:
        lse = q.new_empty(q.shape[:2], dtype=torch.float32) if self._batch.with_lse else None
        launcher, launches, output = self._launcher, self.launches, Output(rows(out), lse)
        context, mask = self._context(cache), self._mask
        if self.drawing is None:
            self._decode_exactly(output, q, context, score_mod)
        else:
            inputs = self.inputs(q, cache, score_mod, sparse_count)
            draw = self.drawing.prepare(launches[DRAW], output, inputs)
            with fork(q.device, nth=1) as second_stream:  # one of the two is mostly empty
                with second_stream:
                    draw()
                self._decode_exactly(output, q, context, score_mod)
            del draw  # and its workspace, which the stages below may need
        if PREFILL in launches:
            indices = self.select_for_prefill(q, cache, score_mod, sparse_count)
            counted = output
            if indices is not EVERY_BLOCK and sparse_count is not None and sparse_count.numel() > 1:
                counted = output._replace(counters=sparse_count, histogram=PREFILL_MASS)
            launcher.attend(launches[PREFILL], counted, q, context, mask, score_mod, indices)
        if self._widening is not None:
            copy = self._widening.copy_of(context, q.dtype)
            launcher.attend(launches[WIDENED], output, q, copy, mask, score_mod)
        if PROMPT_END in launches:
            launcher.attend(launches[PROMPT_END], output, q, context, mask, score_mod)
        return None if lse is None else natural_lse(lse)

    def _decode_exactly(
        self, out: Output, q: torch.Tensor, context: Context, score_mod: ScoreMod
    ) -> None:
        launches, arguments = self.launches, (out, q, context, self._mask, score_mod)
        if self._sharing is not None:
            self._sharing.attend(launches[DECODE], launches[SHARED], *arguments)
        elif DECODE in launches:
            self._launcher.attend(launches[DECODE], *arguments)

    def select_for_prefill(
        self,
        q: torch.Tensor,
        cache: PagedKVCache,
        score_mod: ScoreMod,
        sparse_count: torch.Tensor | None = None,
    ) -> BlockIndices:
        """Choose the blocks of each query block of prompt tokens that selects."""
        if self._prefill_rule is None:
            return EVERY_BLOCK
        inputs = self.inputs(q, cache, score_mod, sparse_count)
        return self._block_selector.select(self.launches[PREFILL_SCORE], inputs)

    def inputs(
        self,
        q: torch.Tensor,
        cache: PagedKVCache,
        score_mod: ScoreMod,
        sparse_count: torch.Tensor | None = None,
    ) -> Inputs:
        return Inputs(q, cache._summary_view, self._context(cache), score_mod, sparse_count)

    def _context(self, cache: PagedKVCache) -> Context:
        table = self._batch.block_table
        stride = 0 if table is None else table.stride(0)
        return Context(*cache._paged, table, stride, constant(self._layer.group), BLOCK)
