"""A layer of latent attention (MLA) as vLLM sets it up, and the launches that serving it makes."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import triton

from nsa_backend._core.batch import BatchMetadata
from nsa_backend._core.latent_cache import (
    IndexCache,
    LatentCache,
    PackedLatentCache,
    check_latent_sizes,
)
from nsa_backend._methods.dsa import Dsa, DsaConfig
from nsa_backend._methods.mla import ABSORBED, MlaConfig, store_latents
from nsa_backend._serving.expansion import Heads, warm_up_expansion
from nsa_backend._serving.layer import Layer, PlanCache, make_score_mod
from nsa_kernels.cache.packed_latents import ROW_BYTES
from nsa_kernels.common.gpus import Gpu

from .cases import Case
from .launches import RecordedLaunch, recording
from .layers import CACHE_BYTES, META, REQUESTS, TOKENS, ServedLayer


@dataclass(frozen=True)
class LatentLayer(ServedLayer):
    """`dims` are the sizes of a cached row and of its latent."""

    expanded_dims: tuple[int, int] = (192, 128)
    topk: int | None = None  # with DSA, whose indexer has the next two sizes
    index_heads: int = 64
    index_dim: int = 128
    packed: bool = False  # whether the cache has the format fp8_ds_mla

    @classmethod
    def of(cls, config: Any, heads: int, **fields: Any) -> Self:
        rank, rope_dim = config.kv_lora_rank, config.qk_rope_head_dim
        check_latent_sizes(rank, rope_dim)
        expanded_dims = config.qk_nope_head_dim + rope_dim, config.v_head_dim
        layer = cls(heads, 1, (rank + rope_dim, rank), expanded_dims=expanded_dims, **fields)
        if layer.packed and not (Dsa.recognises(config) and layer.dims == (576, 512)):
            raise ValueError("fp8_ds_mla is for DSA with latents of 512 + 64")
        if not Dsa.recognises(config):
            return layer
        sinks = getattr(config, "learnable_sink", False)  # as in Hy4
        indexer = {"index_heads": config.index_n_heads, "index_dim": config.index_head_dim}
        return replace(layer, topk=config.index_topk, sinks=sinks, **indexer)

    def cases(self, base: Case) -> list[Case]:
        """`base` in each form of attention that the layer runs."""
        if self.topk:
            return [replace(base, sparse=DsaConfig(self.topk))]
        key_dim, value_dim = self.expanded_dims
        expanded = replace(base, kv_heads=self.heads, head_dim=key_dim, v_head_dim=value_dim)
        return [
            replace(base, sparse=MlaConfig()),
            replace(expanded, sparse=MlaConfig(absorbed=False), fp8=False),
        ]

    def __str__(self) -> str:
        width, rank = self.dims
        method = f"DSA of {self.topk} keys" if self.topk else "exact"
        sizes = f"{self.heads} heads over latents of {rank} + {width - rank}"
        return f"{sizes}, pages of {self.page_size}, {method}"


def _tensor(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=META)


def _batch(spec: LatentLayer, requests: int, max_query_len: int) -> BatchMetadata:
    table = _tensor(requests, triton.cdiv(spec.max_len, spec.page_size))
    lengths = _tensor(requests + 1), _tensor(requests), max_query_len
    return BatchMetadata(table, *lengths, max_decode_len=spec.max_decode_len)


def _run_indexer(spec: LatentLayer, indices: torch.Tensor, pages: int) -> None:
    cache = IndexCache(_tensor(pages, spec.page_size, spec.index_dim + 4, dtype=torch.uint8))
    keys = _tensor(TOKENS, spec.index_dim, dtype=spec.dtype)
    Dsa.store_index_keys(cache, keys, _tensor(TOKENS, dtype=torch.int64))
    q = _tensor(TOKENS, spec.index_heads, spec.index_dim, dtype=cache.dtype)
    weights = _tensor(TOKENS, spec.index_heads, dtype=torch.float32)
    for queries in 1, spec.max_decode_len, TOKENS // REQUESTS:
        own, batch = slice(queries * REQUESTS), _batch(spec, REQUESTS, queries)
        Dsa.select(indices[own], q[own], weights[own], cache, batch)


def _serve(spec: LatentLayer, cache: LatentCache) -> None:
    """Run one step on meta tensors, as the adapter does. Warm-up adds the other kinds of step."""
    width, rank = spec.dims
    parts = (_tensor(TOKENS, size, dtype=spec.dtype) for size in (rank, width - rank))
    store_latents(cache, next(parts), next(parts), _tensor(TOKENS, dtype=torch.int64))
    sinks = _tensor(spec.heads, dtype=torch.float32) if spec.sinks else None
    inputs, layer = {}, Layer(make_score_mod(0.1, sinks=sinks), META, ABSORBED)
    if spec.topk:
        inputs["token_indices"] = _tensor(TOKENS, spec.topk)
        layer = Layer(layer.score_mod, META, Dsa(DsaConfig(spec.topk, spec.packed)))
        _run_indexer(spec, inputs["token_indices"], cache.pages)
    else:
        heads = Heads(spec.heads, *spec.expanded_dims, spec.dtype.itemsize)
        projected = spec.heads * (sum(spec.expanded_dims) - (width - rank))
        warm_up_expansion(
            heads, TOKENS, cache, lambda rows: rows.new_empty(len(rows), projected), spec.dtype
        )
    q, out = (_tensor(TOKENS, spec.heads, dim, dtype=spec.dtype) for dim in spec.dims)
    layer.attend(out, q, cache, PlanCache(_batch(spec, REQUESTS, TOKENS // REQUESTS)), **inputs)


def latent_launches(gpu: Gpu, spec: LatentLayer) -> list[RecordedLaunch]:
    """Every launch of the layer, while an engine profiles, warms up and serves."""
    scale = _tensor(1, dtype=torch.float32) if spec.fp8 else 1.0
    with recording(gpu) as launches:
        for size in CACHE_BYTES:
            width, dtype = ROW_BYTES if spec.packed else spec.dims[0], spec.cache_dtype(gpu)
            pages = triton.cdiv(size, spec.page_size * width * dtype.itemsize)
            rows = _tensor(pages, spec.page_size, width, dtype=dtype)
            cache = (
                PackedLatentCache(rows) if spec.packed else LatentCache(rows, spec.dims[1], scale)
            )
            _serve(spec, cache)
    return launches
