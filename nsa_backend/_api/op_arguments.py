"""Caches and configs as the tensors and numbers that a custom op can take, and back."""

from typing import Any

import torch

from nsa_backend._core.arguments import as_positive
from nsa_backend._core.cache import PagedKVCache
from nsa_backend._core.flat import Flat
from nsa_backend._methods.nsa import NSAConfig
from nsa_backend._methods.sketch import SparseConfig

Scale = torch.Tensor | None
CacheArguments = tuple[list[torch.Tensor], list[int], Scale, Scale, list[float]]
_SKETCH, _NSA = 1, 2


def pack_config(config: SparseConfig | NSAConfig | None) -> list[float]:
    """Its kind, and then its fields. One that is None is 0."""
    if config is None:
        return []
    if isinstance(config, NSAConfig):
        sizes = config.block_size, config.block_count, config.window
        return [_NSA, *sizes, int(config.force_current_only)]
    if not isinstance(config, SparseConfig):
        raise TypeError(
            f"sparse must be a SparseConfig or an NSAConfig, not {type(config).__name__}"
        )
    budgets = config.budget or 0, config.prefill_budget or 0
    rest = config.sink, config.local, config.exact_below, int(bool(config.prefill))
    return [_SKETCH, *budgets, *rest, config.budget_share or 0]


def unpack_config(packed: list[float]) -> SparseConfig | NSAConfig | None:
    if not packed:
        return None
    kind, *fields = map(int, packed)
    if kind == _NSA:
        return NSAConfig(fields[0], fields[1], fields[2], bool(fields[3]))
    budget, prefill_budget = (size or None for size in fields[:2])
    sink, local, exact_below, prefill = fields[2:6]
    share = packed[-1] or None
    return SparseConfig(budget, sink, local, exact_below, bool(prefill), prefill_budget, share)


def pack_number(name: str, value: Any) -> tuple[float | None, torch.Tensor | None]:
    """A Python number, or else a tensor, which is how a NumPy number is traced."""
    if value is None or type(value) is float:
        return value, None
    if not isinstance(value, int) and hasattr(value, "shape"):
        return None, torch.as_tensor(value, device=getattr(value, "device", "cpu"))
    return as_positive(name, value), None


def pack_cache(cache: PagedKVCache) -> CacheArguments:
    return *cache._flat, cache._k_scale, cache._v_scale, pack_config(cache.sparse)


def unpack_cache(
    storages: list[torch.Tensor],
    places: list[int],
    k_scale: Scale,
    v_scale: Scale,
    made_for: list[float],
) -> PagedKVCache:
    return PagedKVCache._from_flat(
        Flat(storages, places), k_scale, v_scale, unpack_config(made_for)
    )
