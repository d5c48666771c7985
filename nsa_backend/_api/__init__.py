"""The public functions. Each checks its arguments, and then delegates to a method."""

from nsa_backend._core.cache import PagedKVCache
from nsa_backend._methods.nsa import NSAConfig
from nsa_backend._methods.sketch import SparseConfig

from . import ops
from .layouts import convert_cache, view_cache
from .merge import merge_attention
from .paged import paged_attention, refresh_summaries, write_kv
from .unpaged import nsa_forward, selection_attention
