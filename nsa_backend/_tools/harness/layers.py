"""An attention layer as an engine sets it up, and the launches that serving it makes."""

from dataclasses import dataclass
from typing import Any

import torch
import triton

from nsa_backend._core.batch import BatchMetadata
from nsa_backend._core.cache import PagedKVCache
from nsa_backend._core.method import method_of
from nsa_backend._core.summary import BLOCK_SIZE
from nsa_backend._methods.paths import check_runnable
from nsa_backend._serving.layer import Layer, PlanCache, make_score_mod
from nsa_kernels.common.gpus import Gpu
from nsa_kernels.variants import OPTIONS

from .launches import RecordedLaunch, recording

META = torch.device("meta")
TOKENS, REQUESTS = 2048, 8
CACHE_BYTES = 16 << 20, 5 << 30  # an engine profiles on a small cache, and serves on a large one


@dataclass(frozen=True)
class ServedLayer:
    """One GPU's part of an attention layer, under tensor parallelism."""

    heads: int
    kv_heads: int
    dims: tuple[int, int]  # the head sizes of K and V
    dtype: torch.dtype = torch.bfloat16
    fp8: bool = False  # whether the cache is in the GPU's own e4m3
    page_size: int = BLOCK_SIZE
    max_len: int = 1 << 17
    max_decode_len: int = 1  # a request's queries in a step that verifies drafts
    summaries: Any = None  # the config of the method whose summaries the pages have room for
    head_sizes: frozenset[int] = frozenset()  # of all the layers, as that room depends on them
    selects: bool = False
    cached: bool = True  # an encoder's layer is not
    causal: bool = True
    window: int | None = None
    chunked: bool = False  # whether the engine hands it each chunk of the context as a request
    softcap: bool = False
    alibi: bool = False
    alibi_sqrt: bool = False
    sinks: bool = False
    spans: bool = False  # whether an image's tokens see each other
    spans_in_window: bool = False
    invariant: bool = False

    @property
    def options(self) -> list[str]:
        """The names of what sets the layer apart from plain causal attention."""
        present = dict(uncached=not self.cached, bidirectional=not self.causal)
        present |= {name: getattr(self, name) for name in ("chunked", *OPTIONS)}
        return [name for name, value in present.items() if value]

    @property
    def is_global(self) -> bool:
        """Whether this is a decoder's layer over the whole context. Only those keep summaries."""
        return self.cached and self.causal and self.window is None and not self.chunked

    def cache_dtype(self, gpu: Gpu) -> torch.dtype:
        return gpu.fp8_dtypes[0] if self.fp8 else self.dtype

    def token_bytes(self, gpu: Gpu) -> int:
        """The room of one token in the cache, with its share of the summaries."""
        dtype, elements = self.cache_dtype(gpu), sum(self.dims)
        if (summary := method_of(self.summaries).summary) is not None:
            elements += summary.elements_per_token(self.dims, dtype, self.head_sizes)
        return self.kv_heads * elements * dtype.itemsize

    def __str__(self) -> str:
        key_dim, value_dim = self.dims
        sizes = key_dim if key_dim == value_dim else f"{key_dim} and {value_dim}"
        words = [f"{self.heads}/{self.kv_heads} heads of {sizes}"]
        words += [f"pages of {self.page_size}"] * self.cached
        words += [f"window {self.window}" if name == "window" else name for name in self.options]
        return ", ".join([*words, "sparse" if self.selects else "exact"])


def serving_launches(gpu: Gpu, spec: ServedLayer) -> list[RecordedLaunch]:
    """Every launch of the layer, while an engine profiles, warms up and serves."""
    dtype, (key_dim, value_dim) = spec.cache_dtype(gpu), spec.dims
    scale = torch.empty(1, device=META) if spec.fp8 else 1.0
    width = spec.token_bytes(gpu) // spec.kv_heads // dtype.itemsize
    sparse = spec.summaries if spec.is_global else None
    with recording(gpu) as launches:
        for size in CACHE_BYTES:
            pages = triton.cdiv(size, spec.page_size * spec.token_bytes(gpu))
            shape = pages, spec.kv_heads, spec.page_size, width
            pool = torch.empty(shape, dtype=dtype, device=META)
            serve(spec, PagedKVCache._over_pool(pool, key_dim, value_dim, scale, scale, sparse))
    return launches


def serve(spec: ServedLayer, cache: PagedKVCache) -> None:
    """Run one step on meta tensors, as an adapter does. Warm-up adds the other kinds of step."""

    def tensor(*shape: int, dtype: torch.dtype = spec.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=META)

    check_runnable(spec.dtype, cache.dtype, META)
    sinks = tensor(spec.heads) if spec.sinks else None
    slopes = tensor(spec.heads, dtype=torch.float32) if spec.alibi or spec.alibi_sqrt else None
    score_mod = make_score_mod(0.1, 30.0 * spec.softcap, sinks, slopes, spec.alibi_sqrt)
    method = method_of(spec.summaries if spec.selects else None)
    layer = Layer(score_mod, META, method, spec.window, spec.spans_in_window)

    flagged = method_of(spec.summaries).reads_is_decode
    batch = BatchMetadata(
        tensor(REQUESTS, triton.cdiv(spec.max_len, cache.page_size), dtype=torch.int32),
        tensor(REQUESTS + 1, dtype=torch.int32),
        tensor(REQUESTS, dtype=torch.int32),
        max_query_len=TOKENS - REQUESTS + 1,
        is_decode=tensor(REQUESTS, dtype=torch.bool) if flagged else None,
        force_exact=tensor(REQUESTS, dtype=torch.bool) if flagged else None,
        max_decode_len=spec.max_decode_len,
        causal=spec.causal,
        spans=tensor(TOKENS, 2, dtype=torch.int32) if spec.spans else None,
        batch_invariant=spec.invariant,
    )
    q, out = (tensor(TOKENS, spec.heads, dim) for dim in spec.dims)
    k, v = (tensor(TOKENS, spec.kv_heads, dim) for dim in spec.dims)
    if not spec.cached:
        layer.attend_uncached(out, q, k, v, batch)
        return
    layer.write(cache, k, v, tensor(TOKENS, dtype=torch.int64))
    inputs = {"gates": tensor(TOKENS, spec.heads, 3)} if "gates" in method.inputs else {}
    layer.attend(out, q, cache, PlanCache(batch), **inputs)
