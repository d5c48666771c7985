"""MLA and DSA in PyTorch."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from nsa_backend._core.batch import BatchMetadata
from nsa_backend._core.cache_view import CacheView
from nsa_backend._core.latent_cache import IndexCache, LatentCache
from nsa_backend._core.layer_spec import LayerSpec
from nsa_kernels.cache.index_keys import LEAST_MAGNITUDE
from nsa_kernels.cache.packed_latents import GROUPS, RANK, ROPE_AT, ROW_BYTES
from nsa_kernels.common.score_mod import ScoreMod

from .dense import ExactPlan
from .request import lse_of_no_keys, requests_of

_SCORES_AT_ONCE = 1 << 24


class MlaPlan(ExactPlan):
    """In either form, MLA is exact attention over the cache's view."""

    def __init__(self, batch: BatchMetadata, layer: LayerSpec, tokens: int, absorbed: bool) -> None:
        super().__init__(batch, layer, tokens)


@dataclass
class DsaPlan:
    batch: BatchMetadata
    layer: LayerSpec
    tokens: int
    topk: int
    packed: bool

    def run(
        self,
        out: torch.Tensor,
        q: torch.Tensor,
        cache: CacheView,
        score_mod: ScoreMod,
        sparse_count: torch.Tensor | None = None,
        **inputs: torch.Tensor,
    ) -> torch.Tensor | None:
        out.zero_()
        lse, batch = lse_of_no_keys(q, score_mod), self.batch
        if self.packed:
            batch, cache = _unpacked(batch, cache)
        for request in requests_of(batch, self.layer, cache, score_mod):
            for tokens in request.pieces(request.tokens):
                position, listed = tokens + request.to_position, inputs["token_indices"][tokens]
                kept = q.new_zeros(len(tokens), request.length + 1, dtype=torch.bool)
                kept.scatter_(1, listed.long() + 1, True)  # -1 goes to a column that is dropped
                result, lse[tokens] = request.attend_within(q[tokens], position, kept[None, :, 1:])
                out[tokens] = result.to(out.dtype)
                if sparse_count is not None:
                    sparse_count += (position >= self.topk).sum()
        return lse if self.batch.with_lse else None


def quantised(keys: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Vectors [..., dim] in fp8, and each one's scale, as `nsa_kernels.cache.index_keys` has it."""
    least = keys.float().abs().amax(-1).clamp(min=LEAST_MAGNITUDE.value) / torch.finfo(dtype).max
    mantissa, exponent = least.frexp()
    scale = torch.ones_like(least).ldexp(exponent - (mantissa == 0.5).int())
    return (keys.float() / scale[..., None]).to(dtype), scale


def _packed_parts(cache: CacheView) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Views [pages, page_size, ...] of the latents, the scales and the rotary parts."""
    shape = len(cache.keys), cache.page_size, ROW_BYTES
    rows = cache.keys.as_strided(shape, (cache.keys.stride(0), ROW_BYTES, 1))
    latents, scales, rotary = rows.tensor_split([RANK.value, ROPE_AT.value], dim=-1)
    return latents, scales.view(torch.float32), rotary.view(torch.bfloat16)


def unpacked_pages(cache: CacheView, pages: torch.Tensor | slice) -> torch.Tensor:
    """[pages, page_size, rank + rope_dim] in float32, from a cache in the format fp8_ds_mla."""
    latents, scales, rotary = (part[pages].float() for part in _packed_parts(cache))
    latents = (latents.unflatten(-1, (GROUPS.value, -1)) * scales[..., None]).flatten(-2)
    return torch.cat([latents, rotary], dim=-1)


def _unpacked(batch: BatchMetadata, cache: CacheView) -> tuple[BatchMetadata, CacheView]:
    """The same batch, over a copy in float32 of the pages that it names."""
    assert batch.block_table is not None
    pages, table = batch.block_table.clamp(0, len(cache.keys) - 1).unique(return_inverse=True)
    copy = LatentCache(unpacked_pages(cache, pages))
    return batch._replace(block_table=table.int()), copy._view


@torch.no_grad()
def write_packed_latents(
    cache: CacheView, latents: torch.Tensor, rotary: torch.Tensor, slots: torch.Tensor
) -> None:
    live = slots >= 0
    at = slots[live] // cache.page_size, slots[live] % cache.page_size
    groups, scales = quantised(latents[live].unflatten(-1, (GROUPS.value, -1)), cache.dtype)
    new = groups.flatten(-2), scales, rotary[live].bfloat16()
    for part, rows in zip(_packed_parts(cache), new, strict=True):
        part[at] = rows


@torch.no_grad()
def write_index_keys(cache: IndexCache, keys: torch.Tensor, slots: torch.Tensor) -> None:
    live = slots >= 0
    at = slots[live] // cache.page_size, slots[live] % cache.page_size
    cache._keys[at], cache._scales[at] = quantised(keys[live], cache.dtype)


def index_scores(
    q: torch.Tensor, weights: torch.Tensor, cache: IndexCache, batch: BatchMetadata
) -> Iterator[tuple[slice, torch.Tensor]]:
    """Some tokens of q at a time, and their scores [tokens, keys], with -inf for unseen keys."""
    assert batch.block_table is not None
    starts = batch.query_start.tolist()
    for request, length in enumerate(batch.seq_lens.tolist()):
        key = torch.arange(length, device=q.device)
        at = batch.block_table[request, key // cache.page_size], key % cache.page_size
        keys, end = cache._keys[at].float() * cache._scales[at][:, None], starts[request + 1]
        size = max(1, _SCORES_AT_ONCE // (q.shape[1] * max(length, 1)))
        for first in range(starts[request], end if length else 0, size):
            tokens = slice(first, min(first + size, end))
            scores = (weights[tokens, None] @ (q[tokens].float() @ keys.T).relu_())[:, 0]
            position = torch.arange(first, tokens.stop, device=q.device) + length - end
            yield tokens, scores.nan_to_num_().masked_fill_(key > position[:, None], -torch.inf)


def select_tokens(
    indices: torch.Tensor,
    q: torch.Tensor,
    weights: torch.Tensor,
    cache: IndexCache,
    batch: BatchMetadata,
) -> None:
    indices.fill_(-1)
    for tokens, scores in index_scores(q, weights, cache, batch):
        best = scores.argsort(descending=True, stable=True)[:, : indices.shape[1]].sort().values
        indices[tokens, : best.shape[1]] = best.where(scores.gather(1, best) > -torch.inf, -1).int()
