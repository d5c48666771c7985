"""Caches and configs as the tensors and numbers that a custom op can take, and back."""

import torch

from nsa_backend._core.cache import PagedKVCache
from nsa_backend._core.flat import Flat
from nsa_backend._methods.nsa import NSAConfig
from nsa_backend._methods.sketch import SparseConfig, _Floor

Scale = torch.Tensor | None
CacheArguments = tuple[list[torch.Tensor], list[int], Scale, Scale, list[float]]
_SKETCH, _NSA = 1, 2


def pack_config(config: SparseConfig | NSAConfig | None) -> list[float]:
    """Its kind, and then its fields. A budget that was left unset is negative."""
    if config is None:
        return []
    if isinstance(config, NSAConfig):
        sizes = config.block_size, config.block_count, config.window
        return [_NSA, *sizes, int(config.force_current_only)]
    if not isinstance(config, SparseConfig):
        raise TypeError("sparse must be a SparseConfig or an NSAConfig")
    budgets = config.budget, config.prefill_budget
    # `real` is a plain int. PyTorch 2.11 cannot trace `int()` or arithmetic on a subclass.
    signed = [-budget.real if isinstance(budget, _Floor) else budget for budget in budgets]
    rest = config.sink, config.local, config.exact_below, int(bool(config.prefill))
    return [_SKETCH, *signed, *rest, config.budget_share or 0]


def unpack_config(packed: list[float]) -> SparseConfig | NSAConfig | None:
    if not packed:
        return None
    kind, *fields = map(int, packed)
    if kind == _NSA:
        return NSAConfig(fields[0], fields[1], fields[2], bool(fields[3]))
    budget, prefill_budget = (_Floor(-size) if size < 0 else size for size in fields[:2])
    sink, local, exact_below, prefill = fields[2:6]
    share = packed[-1] or None
    return SparseConfig(budget, sink, local, exact_below, bool(prefill), prefill_budget, share)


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
