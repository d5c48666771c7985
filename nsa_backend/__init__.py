"""Paged attention, exact or sparse, on an engine's own KV cache.

The names below are public. Every module whose name starts with an underscore is private.
"""

from ._api import paged_attention, refresh_summaries, write_kv
from ._cache import PagedKVCache
from ._config import NSAConfig, SparseConfig
from ._layouts import convert_cache, view_cache
from ._unpaged import nsa_forward, selection_attention

__all__ = [
    "NSAConfig",
    "PagedKVCache",
    "SparseConfig",
    "convert_cache",
    "nsa_forward",
    "paged_attention",
    "refresh_summaries",
    "selection_attention",
    "view_cache",
    "write_kv",
]
