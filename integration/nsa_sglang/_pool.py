"""SGLang's KV pool as the library's caches, and the room for summaries beside it."""

import logging
from typing import Any

import torch
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.model_executor.pool_configurator import create_memory_pool_configurator
from sglang.srt.runtime_context import get_parallel

from nsa_backend import PagedKVCache, view_cache
from nsa_backend._serving import FP8_DTYPES, USE_ANOTHER, ServerConfig, describe_summaries

from ._support import server_config

logger = logging.getLogger("sglang.nsa_rocm")

_LAYOUTS = {"nhd": "NHD", "hnd": "HND", "vectorized_5d": "packed"}

room_is_reserved = False


def less_summaries(sizer: Any, budget: int) -> int:
    """The part of `budget` that a pool may take, if the rest is to hold its summaries."""
    global room_is_reserved
    room_is_reserved = True
    config = server_config(sizer.model_config)
    if (summary := config.method.summary) is None or budget <= 0:
        return budget
    whole = create_memory_pool_configurator(sizer).calculate_pool_sizes(budget, sizer.page_size)
    blocks = (whole.max_total_num_tokens + sizer.page_size) // summary.block
    # Summaries would take that much beside a pool of the whole budget. Both shrink in proportion.
    share = budget * budget // (budget + blocks * _bytes_per_block(sizer, config))
    logger.info(describe_summaries(1 - share / budget))
    return share


def _bytes_per_block(sizer: Any, config: ServerConfig) -> int:
    """One block's summaries on this GPU. Windowed layers count, unless in a pool of their own."""
    assert config.method.summary is not None
    model, layers = sizer.model_config, sizer.layer_info
    indices = set(range(layers.start_layer, layers.end_layer))
    if (full := (sizer.mambaish_config or layers).full_attention_layer_ids) is not None:
        indices &= set(full)
    selecting = sum(config.method_for(index, None).selects for index in indices)
    dims = model.head_dim, model.v_head_dim
    heads = model.get_num_kv_heads(get_parallel().attn_tp_size)
    return selecting * heads * config.method.summary.aligned_row_bytes(dims, sizer.kv_cache_dtype)


def cache_of(stored: Any, layer: Any) -> PagedKVCache:
    """A view of the keys and values of a `RadixAttention`, which the pool's router has found."""
    pool = stored.view
    # A subclass stores something else, such as 4-bit keys, under the same names.
    if (
        type(pool) is not MHATokenToKVPool
        or pool.is_quantized_kv_cache
        or pool.kv_cache_layout not in _LAYOUTS
    ):
        raise ValueError(
            f"nsa_rocm reads plain NHD, HND and 5D pools, and this is a {type(pool).__name__}: "
            f"{USE_ANOTHER}"
        )
    layout, tensors = _LAYOUTS[pool.kv_cache_layout], stored.kv()
    if layout == "NHD":
        tensors = [_in_pages(slots, pool.page_size) for slots in tensors]
    scales = {}
    if pool.dtype in FP8_DTYPES and layer.k_scale is not None:
        scales = {"k_scale": layer.k_scale, "v_scale": layer.v_scale}
    return view_cache(layout, *tensors, **scales)


def _in_pages(slots: torch.Tensor, page_size: int) -> torch.Tensor:
    return slots[: len(slots) - len(slots) % page_size].unflatten(0, (-1, page_size))
