"""The public functions. Each checks its arguments, and then delegates to a method."""

from nsa_backend._core.cache import PagedKVCache
from nsa_backend._core.latent_cache import IndexCache, LatentCache
from nsa_backend._methods.nsa import NSAConfig
from nsa_backend._methods.sketch import SparseConfig

from . import ops
from .latent import dsa_topk, mla_attention, write_index_keys, write_latents
from .layouts import convert_cache, view_cache
from .merge import merge_attention
from .paged import paged_attention, refresh_summaries, write_kv
from .unpaged import nsa_forward, selection_attention
