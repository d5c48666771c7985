"""Paged attention, exact or sparse, on an engine's own KV cache.

The names below are public. Every module whose name starts with an underscore is private.
"""

from ._api import paged_attention, refresh_summaries, write_kv
from ._cache import PagedKVCache
from ._config import NSAConfig, SparseConfig
from ._layouts import convert_cache, view_cache

__all__ = [
    "NSAConfig",
    "PagedKVCache",
    "SparseConfig",
    "convert_cache",
    "paged_attention",
    "refresh_summaries",
    "view_cache",
    "write_kv",
]
