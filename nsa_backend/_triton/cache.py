"""Launch the kernels that write a cache: its keys and values, and its summaries."""

import torch

from nsa_backend._core.cache_view import CacheView
from nsa_kernels.cache.means import pool
from nsa_kernels.cache.sketch import summarise
from nsa_kernels.cache.write import write as write_tokens
from nsa_kernels.common.gpus import gpu_of
from nsa_kernels.common.kernel_config import ConfigKey, KernelConfig
from nsa_kernels.configs.shipped import shape_of

from .tuning import config_for


def _config(variant: str, cache: CacheView) -> KernelConfig:
    shape = shape_of(cache.dims, query_bytes=2, cache_bytes=cache.dtype.itemsize)
    return config_for(gpu_of(cache.device), ConfigKey(variant, shape))


def write(cache: CacheView, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> None:
    write_tokens(*cache.paged, k, v, slots, _config("write", cache))


def write_sketches(cache: CacheView, slots: torch.Tensor) -> None:
    summarise(cache.summary_view, cache.paged[0], slots, _config("summarise", cache))


def write_means(cache: CacheView, slots: torch.Tensor, quarters: bool) -> None:
    pool(cache.summary_view, cache.paged, slots, not quarters, _config("pool", cache))
