"""The operations, on whichever path their tensors call for. Arguments are already checked."""

import torch

from nsa_kernels import pool, sketch, write
from nsa_kernels.gpus import gpu_of
from nsa_kernels.tiles import Need, Tile

from . import _torch_cache
from ._cache import PagedKVCache
from ._config import NSAConfig, SparseConfig, TrainedConfig
from ._kernel_path import KernelPlan
from ._kernel_trained import ChosenPlan, TrainedPlan
from ._stages import shape_of
from ._step import Step, runs_kernels
from ._torch_path import TorchPlan
from ._torch_trained import TorchChosenPlan, TorchTrainedPlan
from ._tuning import tile_for

Plan = KernelPlan | TrainedPlan | TorchPlan | TorchTrainedPlan


def make_plan(step: Step, q: torch.Tensor, cache: PagedKVCache) -> Plan:
    kernels, config = runs_kernels(q.device), step.sparse
    if isinstance(config, TrainedConfig):
        return TrainedPlan(step, q, cache, config) if kernels else TorchTrainedPlan(step, config)
    return KernelPlan(step, q, cache) if kernels else TorchPlan(step)


def make_chosen_plan(
    step: Step, q: torch.Tensor, cache: PagedKVCache, chosen: torch.Tensor, block: int
) -> ChosenPlan | TorchChosenPlan:
    if runs_kernels(q.device):
        return ChosenPlan(step, q, cache, chosen, block)
    return TorchChosenPlan(step, chosen, block)


def _tile(role: str, cache: PagedKVCache) -> Tile:
    return tile_for(gpu_of(cache.device), Need(role, shape_of(cache, query_bytes=2)))


def summarise(cache: PagedKVCache, slots: torch.Tensor) -> None:
    if not runs_kernels(cache.device):
        _torch_cache.summarise(cache, slots)
    elif isinstance(cache.sparse, SparseConfig):
        sketch.summarise(cache._sketches, cache._paged[0], slots, _tile("summarise", cache))
    else:
        values = isinstance(cache.sparse, NSAConfig)
        pool.pool(cache._compressed, cache._paged, slots, values, _tile("pool", cache))


def store(cache: PagedKVCache, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> None:
    """Write one token for each slot, then summarise the blocks that this completed."""
    if runs_kernels(cache.device):
        write.write(*cache._paged, k, v, slots, _tile("write", cache))
    else:
        _torch_cache.write(cache, k[: len(slots)], v[: len(slots)], slots)
    if cache.summaries is not None:
        summarise(cache, slots)
