"""The plans in which every query has blocks of its own, in PyTorch."""

from dataclasses import dataclass

import torch
from torch.nn.functional import max_pool1d, pad

from nsa_backend._core.batch import BatchMetadata
from nsa_backend._core.cache_view import CacheView
from nsa_backend._core.layer_spec import LayerSpec, MeanScoring
from nsa_kernels.cache.means import QUARTERS
from nsa_kernels.common.block_indices import TopK
from nsa_kernels.common.score_mod import ScoreMod

from .cache import scaled
from .request import requests_of, softmax, weighted
from .topk import as_mask, kept_blocks, ranks


@dataclass
class TrainedPlan:
    """One step of NSA or InfLLM-V2."""

    batch: BatchMetadata
    layer: LayerSpec
    tokens: int
    scoring: MeanScoring

    def run(
        self,
        out: torch.Tensor,
        q: torch.Tensor,
        cache: CacheView,
        score_mod: ScoreMod,
        sparse_count: torch.Tensor | None = None,
        gates: torch.Tensor | None = None,
    ) -> None:
        rule, window = self.scoring.rule, self.scoring.branch_window
        windowed = self.layer._replace(window=window)  # only `attend_exactly` applies the window
        out.zero_()
        for request in requests_of(self.batch, windowed, cache, score_mod):
            for tokens in request.pieces(request.tokens):
                queries, position = q[tokens], tokens + request.to_position
                length = int(position[-1]) + 1
                complete = torch.arange(length // rule.block, device=q.device)
                means = cache.summary_rows[request.places(complete)]
                compressed, ranked = compress(
                    queries, position, means, cache, score_mod.scale, self.scoring
                )
                kept = kept_blocks(ranked, rule.topk).repeat_interleave(rule.block, 2)[..., :length]
                result = request.attend_within(queries, position, kept)[0]
                if gates is not None and compressed is not None:
                    gate = gates[tokens].float()[..., None].unbind(2)
                    result = gate[0] * compressed + gate[1] * result
                    if window:
                        result += gate[2] * request.attend_exactly(queries, tokens).out
                out[tokens] = result.to(out.dtype)
                if sparse_count is not None:
                    sparse_count += (position + 1 >= rule.selects_from).sum()


@dataclass
class GivenPlan:
    """Attention over blocks that the caller chose."""

    batch: BatchMetadata
    layer: LayerSpec
    tokens: int
    rule: TopK

    def run(
        self,
        out: torch.Tensor,
        q: torch.Tensor,
        cache: CacheView,
        score_mod: ScoreMod,
        sparse_count: None = None,
        *,
        block_indices: torch.Tensor,
    ) -> torch.Tensor:
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        for request in requests_of(self.batch, self.layer, cache, score_mod):
            for tokens in request.pieces(request.tokens):
                position = tokens + request.to_position
                block = torch.arange(int(position[-1]) + 1, device=q.device) // self.rule.block
                kept = as_mask(block_indices[tokens], int(block[-1]) + 1)[..., block].transpose(
                    0, 1
                )
                result, lse[tokens] = request.attend_within(q[tokens], position, kept)
                out[tokens] = result.to(out.dtype)
        return lse


def compress(
    q: torch.Tensor,
    position: torch.Tensor,
    means: torch.Tensor,
    cache: CacheView,
    scale: float,
    scoring: MeanScoring,
) -> tuple[torch.Tensor | None, torch.Tensor]:
    """NSA's compressed branch, and the ranks of the blocks, from `means` [blocks, kv_heads, n]."""
    rule, dim, means = scoring.rule, cache.head_dim, means.transpose(0, 1)
    grouped = q.float().unflatten(1, (cache.kv_heads, -1))

    def logits_of(keys: torch.Tensor) -> torch.Tensor:
        return torch.einsum("nhgd,hkd->hgnk", grouped, scaled(keys, cache.k_scale)) * scale

    complete = torch.arange(means.shape[1], device=q.device) < (position[:, None] + 1) // rule.block
    whole = logits_of(means[..., :dim]).masked_fill_(~complete, -torch.inf)
    if scoring.quarters:
        parts = logits_of(means[..., dim:].unflatten(2, (QUARTERS.value, dim)).flatten(1, 2))
        compressed, scores = None, _window_scores(whole, parts)
    else:
        weights = softmax(whole)[0]
        compressed = weighted(weights, scaled(means[..., dim:], cache.v_scale))
        scores = weights.sum(1)
    blocks = int(position[-1]) // rule.block + 1
    return compressed, ranks(pad(scores, (0, blocks - scores.shape[2])), position, rule)


def _pairs(logits: torch.Tensor) -> torch.Tensor:
    """The logits of the means of two neighbours."""
    return (logits[..., :-1] + logits[..., 1:]) / 2


def _window_scores(whole: torch.Tensor, quarters: torch.Tensor) -> torch.Tensor:
    """InfLLM-V2: each block's best window of two quarters, normalised by windows of two blocks."""
    if whole.shape[-1] == 0:
        return whole.sum(1)
    weights = (_pairs(quarters) - _pairs(whole).logsumexp(-1, keepdim=True)).exp().sum(1)
    return max_pool1d(pad(weights, (1, 1)), QUARTERS.value + 1, QUARTERS.value)
