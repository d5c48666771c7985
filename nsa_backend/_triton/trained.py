"""The plan for checkpoints that were trained sparse, which score blocks by their means.

    NSA        compressed -> score, beside window -> union, each branch added to the output
    InfLLM-V2  normaliser -> score_pairs -> union

Those are the names of kernel variants.
"""

import torch

from nsa_backend._core.batch import BatchMetadata
from nsa_backend._core.cache import PagedKVCache
from nsa_backend._core.layer_spec import LayerSpec, Limits, MeanScoring
from nsa_kernels.attention.output import Output
from nsa_kernels.common.addressing import Context, rows
from nsa_kernels.common.block_indices import BlockIndices
from nsa_kernels.common.gpus import Gpu
from nsa_kernels.common.launch import constant
from nsa_kernels.common.schedule import SplitParams
from nsa_kernels.common.score_mod import ScoreMod
from nsa_kernels.common.shipped import trained_rows
from nsa_kernels.common.work_list import UNBOUNDED
from nsa_kernels.selection.mean_scores import Scores, score

from .launcher import Launcher, fork, mask_of
from .query_blocks import (
    QueryBlockPlan,
    Runs,
    list_capacity,
    padded_blocks,
    query_block_size,
    score_target,
)

_COMPRESSED, _SELECTED, _WINDOW = range(3)  # the branches, in the order of NSA's gates


def _variants_over_means(scoring: MeanScoring) -> tuple[str, str]:
    """The variant that attends to the means, and the one that scores them."""
    return ("normaliser", "score_pairs") if scoring.quarters else ("compressed", "score")


def workspace_bytes(gpu: Gpu, layer: LayerSpec, limits: Limits, scoring: MeanScoring) -> int:
    """A bound on the temporary memory of a `TrainedPlan`, work lists aside."""
    launcher, kv_heads, tokens, sizes = Launcher(gpu, layer), layer.kv_heads, limits.tokens, []
    rule, (over_means, scorer) = scoring.rule, _variants_over_means(scoring)
    attending = [over_means, "union", "window"] if scoring.branch_window else [over_means, "union"]
    max_blocks = padded_blocks(limits.max_len, rule)
    for short in True, False:
        configs = {
            name: launcher.config(name, trained_rows(name, short)) for name in (scorer, *attending)
        }
        queries = query_block_size(layer.group, short)
        items = score_target(gpu, configs[scorer], kv_heads, queries, max_blocks)
        scores = 2 * items * kv_heads * queries * max_blocks
        partials = max(launcher.partials_size(configs[name]) for name in attending)
        lists = min(tokens, tokens // queries + limits.generating + 1) * kv_heads
        per_list = 3 * list_capacity(rule, queries, max_blocks) + 1  # the four of `BlockIndices`
        sizes.append(max(scores, partials) + lists * per_list)
    return 4 * (max(sizes) + tokens * layer.heads)  # with the log-sum-exp, all of 32 bits


class TrainedPlan(QueryBlockPlan):
    """One step of NSA or InfLLM-V2."""

    def __init__(
        self, batch: BatchMetadata, layer: LayerSpec, tokens: int, scoring: MeanScoring
    ) -> None:
        self._scoring, self._window = scoring, mask_of(batch, scoring.branch_window)
        self._means_variant, self.score_variant = _variants_over_means(scoring)
        variants = {
            self._means_variant: self._split_means,
            self.score_variant: self._split_scores,
            "union": self._split_selected,
        }
        if scoring.branch_window:
            variants["window"] = self._split_window
        super().__init__(batch, layer, tokens, scoring.rule, variants)

    def _split_means(self, runs: Runs, plain: SplitParams) -> SplitParams:
        """Each key of a tile of means stands for a block of the context."""
        return plain._replace(keys=plain.keys * self._rule.block)

    def _split_scores(self, runs: Runs, plain: SplitParams) -> SplitParams:
        """Scoring walks the means too, with one job for each query block."""
        size, keys = runs.query_block, plain.keys * self._rule.block
        return plain._replace(rows=size * plain.group, keys=keys, query_block=size)

    def _split_window(self, runs: Runs, plain: SplitParams) -> SplitParams:
        reach = self._scoring.branch_window + plain.rows // plain.group
        return plain._replace(reach=min(reach, UNBOUNDED))

    def run(
        self,
        out: torch.Tensor,
        q: torch.Tensor,
        cache: PagedKVCache,
        score_mod: ScoreMod,
        sparse_count: torch.Tensor | None = None,
        gates: torch.Tensor | None = None,
    ) -> None:
        def output(branch: int) -> Output:
            if gates is None:
                return Output(rows(out) if branch == _SELECTED else None)
            adds = constant(branch != _COMPRESSED)
            return Output(rows(out), gates=rows(gates[..., branch:]), adds=adds)

        attend, context = self._launcher.attend, self._context(cache._paged)
        for runs in self.runs:
            union, window = runs.launches["union"], runs.launches.get("window")
            lse = self.attend_to_means(runs, output(_COMPRESSED), q, cache, score_mod)
            with fork(q.device, runs.short and window is not None) as second_stream:
                indices = self.select(runs, lse, q, cache, score_mod, sparse_count)
                if window is not None:
                    with second_stream:  # top-k leaves the memory idle
                        attend(window, output(_WINDOW), q, context, self._window, score_mod)
            attend(union, output(_SELECTED), q, context, self._causal, score_mod, indices)
            del indices

    def _over_means(self, cache: PagedKVCache) -> Context:
        return self._context(cache._summary_view, means_per_key=2 if self._scoring.quarters else 1)

    def attend_to_means(
        self, runs: Runs, out: Output, q: torch.Tensor, cache: PagedKVCache, score_mod: ScoreMod
    ) -> torch.Tensor:
        """Attend to the blocks' means, and return the log-sum-exp, which `select` needs."""
        out = out._replace(lse=q.new_empty(q.shape[:2], dtype=torch.float32))
        launch = runs.launches[self._means_variant]
        self._launcher.attend(launch, out, q, self._over_means(cache), self._causal, score_mod)
        return out.lse

    def select(
        self,
        runs: Runs,
        lse: torch.Tensor,
        q: torch.Tensor,
        cache: PagedKVCache,
        score_mod: ScoreMod,
        sparse_count: torch.Tensor | None = None,
    ) -> BlockIndices:
        """Score the blocks, and take each query's top k."""
        (config, work, _), context = runs.launches[self.score_variant], self._over_means(cache)
        kv_heads, queries, max_blocks = self._layer.kv_heads, runs.query_block, self._max_blocks
        items = score_target(self._launcher.gpu, config, kv_heads, queries, max_blocks)
        workspace = q.new_empty((2 * items * kv_heads, queries, max_blocks), dtype=torch.float32)
        scores = Scores(workspace, max_blocks, items * kv_heads)
        indices = self._new_indices(runs, members=queries > 1)
        configs = config, self._launcher.config("choose")
        score(indices, scores, q, lse, score_mod.scale, context, work, sparse_count, configs)
        return indices
