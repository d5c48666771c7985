"""Paged attention, exact or sparse, on an engine's own KV cache.

The names below are public. Every module whose name starts with an underscore is private.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

import nsa_kernels as _nsa_kernels  # noqa: F401  # it must read NSA_ROCM_INTERPRET before Triton loads

if _TYPE_CHECKING:
    from ._api import (
        IndexCache,
        LatentCache,
        NSAConfig,
        PagedKVCache,
        SparseConfig,
        convert_cache,
        dsa_topk,
        merge_attention,
        mla_attention,
        nsa_forward,
        paged_attention,
        refresh_summaries,
        selection_attention,
        view_cache,
        write_index_keys,
        write_kv,
        write_latents,
    )

__all__ = [
    "IndexCache",
    "LatentCache",
    "NSAConfig",
    "PagedKVCache",
    "SparseConfig",
    "convert_cache",
    "dsa_topk",
    "merge_attention",
    "mla_attention",
    "nsa_forward",
    "paged_attention",
    "refresh_summaries",
    "selection_attention",
    "view_cache",
    "write_index_keys",
    "write_kv",
    "write_latents",
]


def __getattr__(name: str) -> object:
    """Import on first use, so that `nsa-rocm --help` does not wait for PyTorch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(_import_module("._api", __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
