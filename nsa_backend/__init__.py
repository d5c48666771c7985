"""Paged attention, exact or sparse, on an engine's own KV cache.

The names below are public. Every module whose name starts with an underscore is private.
"""

from ._api import paged_attention, refresh_summaries, write_kv
from ._cache import PagedKVCache
from ._config import SparseConfig

__all__ = ["PagedKVCache", "SparseConfig", "paged_attention", "refresh_summaries", "write_kv"]
