"""Which path runs on a device: the Triton kernels, or the PyTorch reference."""

import os
from types import ModuleType

import torch
import triton

from nsa_backend import _reference, _triton
from nsa_backend._core.cache import PagedKVCache
from nsa_backend._core.cache_view import CacheView
from nsa_backend._core.dtypes import FP8_DTYPES
from nsa_backend._core.method import Method
from nsa_backend._triton.replay import Replays
from nsa_kernels.common import gpus

_stores = Replays()


def compiles_kernels(device: torch.device) -> bool:
    """Whether tensors on this device go to compiled kernels, which need warming up."""
    if device.type == "cuda":
        return True
    return isinstance(gpu := gpus.gpu_of(device), gpus.StandIn) and gpu.launch is not None


def runs_kernels(device: torch.device) -> bool:
    """Whether tensors on this device go to the Triton kernels, and not to the PyTorch path."""
    if compiles_kernels(device):
        return True
    if device.type != "cpu":
        raise ValueError(f"nsa-rocm runs on GPU and CPU tensors, not on {device}")
    if os.environ.get("NSA_ROCM_INTERPRET") != "1":
        return False
    if not triton.knobs.runtime.interpret:
        raise RuntimeError(
            "NSA_ROCM_INTERPRET=1 came too late: Triton is already imported. "
            "Set TRITON_INTERPRET=1 as well, before Python starts."
        )
    return True


def path_for(device: torch.device) -> ModuleType:
    """`_triton` or `_reference`. Both export the same names, with the same arguments."""
    return _triton if runs_kernels(device) else _reference


def describe_path(device: torch.device) -> str:
    if not runs_kernels(device):
        return "the PyTorch path"
    if compiles_kernels(device):
        return "the Triton kernels"
    return "the kernels in Triton's interpreter"


def check_runnable(dtype: torch.dtype, cache_dtype: torch.dtype, device: torch.device) -> None:
    """Refuse a GPU that we do not support, and the dtypes that the kernels would get wrong."""
    if not runs_kernels(device):
        return
    gpu = gpus.gpu_of(device)
    if not compiles_kernels(device) and dtype == torch.bfloat16:
        raise ValueError("Triton's interpreter computes bfloat16 wrongly: use float16 or float32")
    if cache_dtype in FP8_DTYPES and cache_dtype not in gpu.fp8_dtypes:
        native = " or ".join(map(str, gpu.fp8_dtypes))
        raise ValueError(f"{gpu.arch} does not compute in {cache_dtype}: use {native}")


def _write(
    method: Method, cache: CacheView, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor
) -> None:
    path_for(cache.device).write(cache, k, v, slots)
    method.summarise(cache, slots)


def store(cache: PagedKVCache, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> None:
    """Write one token for each slot, and then summarise the blocks that this completed."""
    store_parts(cache._method, cache._view, k, v, slots)


def store_parts(
    method: Method, cache: CacheView, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor
) -> None:
    _stores.run(_write, (method, cache, k, v, slots), method, cache.device)
