"""vLLM's backends for ROCm as benchmark baselines, each driven through its own classes.

The backend chooses its page size and its cache's layout, builds its metadata and runs `forward`,
as in a server. Only `forward` is timed.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from nsa_backend._tools.harness.baselines import Baseline
from nsa_backend._tools.harness.cases import Case, Problem

_LAYER = "model.layers.0.attn"
_ROCM_PLATFORM = "vllm.platforms.rocm"


def _config_for(case: Case) -> Any:
    """vLLM's default config, with as much of a model's as its layers and builders read."""
    from vllm.config import VllmConfig

    config = VllmConfig()
    config.kernel_config.enable_jit_warmup = False
    config.scheduler_config.max_num_seqs = len(case.lengths)
    config.model_config = SimpleNamespace(
        dtype=case.dtype,
        is_mm_prefix_lm=False,
        get_num_attention_heads=lambda parallel: case.heads,
        get_num_kv_heads=lambda parallel: case.kv_heads,
        get_head_size=lambda: case.head_dim,
    )
    return config


def _page_size(backend: Any, case: Case) -> int:
    """The size that the backend's kernels get in a server, unless the case's pages are smaller."""
    from vllm.config import CacheConfig
    from vllm.v1.worker.utils import select_common_block_size

    preferred = backend.get_preferred_block_size(CacheConfig.DEFAULT_BLOCK_SIZE)
    return select_common_block_size(min(preferred, case.page_size), [backend])


def _empty_cache(backend: Any, spec: Any, pages: int, device: torch.device) -> torch.Tensor:
    """One layer's cache, in the layout that the backend names first."""
    from vllm.v1.kv_cache_interface import compute_layer_kv_cache_shape_bytes

    shape = compute_layer_kv_cache_shape_bytes(spec, pages)
    order = backend.supported_kv_cache_layouts()[0].layer_view_order
    return torch.empty_permuted(shape, order, dtype=torch.int8, device=device).view(spec.dtype)


def _batch_of(problem: Problem, parts: int, slots: torch.Tensor) -> Any:
    """The problem's batch, with each of its pages cut into that many."""
    from vllm.v1.attention.backend import CommonAttentionMetadata

    table, case = problem.block_table, problem.case
    part = torch.arange(parts, dtype=table.dtype, device=table.device)
    return CommonAttentionMetadata(
        query_start_loc=problem.query_start,
        query_start_loc_cpu=problem.query_start.cpu(),
        seq_lens=problem.seq_lens,
        seq_lens_cpu_upper_bound=problem.seq_lens.cpu(),
        num_reqs=len(case.lengths),
        num_actual_tokens=len(problem.q),
        max_query_len=case.max_query_len,
        max_seq_len=case.max_seq_len,
        block_table_tensor=(table[..., None] * parts + part).flatten(1),
        slot_mapping=slots,
    )


class _BackendRun:
    """A layer of one of vLLM's backends, with a problem's keys and values in its own cache."""

    def __init__(self, backend: Any, problem: Problem) -> None:
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.layers.attention import Attention
        from vllm.v1.kv_cache_interface import AttentionSpec

        case, device, config = problem.case, problem.q.device, _config_for(problem.case)
        page_size = _page_size(backend, case)
        sizes = {"num_kv_heads": case.kv_heads, "head_size": case.head_dim}
        spec = backend.customize_spec(
            AttentionSpec(block_size=page_size, dtype=case.dtype, **sizes)
        )
        with set_current_vllm_config(config):
            self._layer = Attention(
                num_heads=case.heads,
                scale=problem.score_mod.scale,
                per_layer_sliding_window=case.window,
                prefix=_LAYER,
                attn_backend=backend,
                **sizes,
            ).to(device)
            builder = backend.get_builder_cls()(spec, [_LAYER], config, device)
        if case.is_decode:  # as speculation sets it, so that a verify step is no prefill
            builder.reorder_batch_threshold = case.max_query_len

        parts, slots = case.page_size // page_size, problem.new_slots()
        self._cache = _empty_cache(backend, spec, len(problem.k) * parts, device)
        k, v = problem.k.flatten(0, 1), problem.v.flatten(0, 1)
        self._write(k, v)
        self._inputs = problem.q, k[slots], v[slots]
        self._metadata = builder.build(0, _batch_of(problem, parts, slots))

    def _write(self, k: torch.Tensor, v: torch.Tensor) -> None:
        """Fill every slot of the cache, in order."""
        slots, layer = torch.arange(len(k), device=k.device), self._layer
        layer.impl.do_kv_cache_update(layer, k.contiguous(), v.contiguous(), self._cache, slots)

    def __call__(self, out: torch.Tensor) -> None:
        self._layer.impl.forward(self._layer, *self._inputs, self._cache, self._metadata, out)


@contextmanager
def _without_hip_kernels() -> Iterator[None]:
    """Stand in for vLLM's ROCm platform, which `ROCM_ATTN` imports at each call."""
    platform = ModuleType(_ROCM_PLATFORM)
    for question in "use_rocm_custom_paged_attention", "on_rdna", "on_gfx115x":
        setattr(platform, question, lambda *_: False)
    before, sys.modules[_ROCM_PLATFORM] = sys.modules.get(_ROCM_PLATFORM), platform
    try:
        yield
    finally:
        del sys.modules[_ROCM_PLATFORM]
        if before is not None:
            sys.modules[_ROCM_PLATFORM] = before


class _TritonKernelsRun(_BackendRun):
    """`ROCM_ATTN` with none of its HIP kernels, which are the cache's writer and a decode."""

    def _write(self, k: torch.Tensor, v: torch.Tensor) -> None:
        from vllm.v1.attention.ops.paged_attn import PagedAttention

        keys, values = PagedAttention.split_kv_cache(self._cache.transpose(0, 1), *k.shape[1:])
        pages, heads, packs, page_size, pack = keys.shape
        keys.copy_(k.view(pages, page_size, heads, packs, pack).permute(0, 2, 3, 1, 4))
        values.copy_(v.view(pages, page_size, heads, -1).permute(0, 2, 3, 1))

    def __call__(self, out: torch.Tensor) -> None:
        with _without_hip_kernels():
            super().__call__(out)


def _backend(name: str) -> Any:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    return AttentionBackendEnum[name].get_class()


def _on_rocm(name: str, *needs: str) -> Baseline:
    if not torch.version.hip:
        raise ImportError("it is for AMD GPUs")
    for module in needs:
        import_module(module)
    return partial(_BackendRun, _backend(name))


def rocm_attention() -> Baseline:
    return _on_rocm("ROCM_ATTN")


def aiter_flash_attention() -> Baseline:
    return _on_rocm("ROCM_AITER_FA", "aiter")


def aiter_unified_attention() -> Baseline:
    return _on_rocm("ROCM_AITER_UNIFIED_ATTN", "aiter")


def rocm_attention_triton_kernels() -> Baseline:
    if torch.version.hip:
        raise ImportError("it is for GPUs that cannot run ROCM_ATTN itself")
    return partial(_TritonKernelsRun, _backend("ROCM_ATTN"))
