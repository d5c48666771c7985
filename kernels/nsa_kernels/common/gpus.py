"""Describe the GPU that a tensor is on: its architecture, compute units and shared memory."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
import triton

from . import switches
from .kernel_config import ConfigKey, KernelConfig


class Gpu(NamedTuple):
    arch: str  # "gfx942", "sm90", ...
    units: int  # compute units, or multiprocessors
    shared_bytes: int  # shared memory (LDS, on AMD) of one unit

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def fp8_dtypes(self) -> tuple[torch.dtype, ...]:
        """The fp8 cache dtypes that the kernels can read on this GPU."""
        if self.arch == "gfx942":
            return torch.float8_e4m3fnuz, torch.float8_e5m2
        if self.arch in ("sm80", "sm86", "sm87"):
            return (torch.float8_e5m2,)
        return torch.float8_e4m3fn, torch.float8_e5m2


KNOWN_GPUS = {
    "gfx942": Gpu("gfx942", 304, 64 << 10),
    "gfx950": Gpu("gfx950", 256, 160 << 10),
    "sm90": Gpu("sm90", 132, 227 << 10),
}
# Few units, so that small tests still use split-KV.
_INTERPRETER = Gpu("interpreter", 4, 227 << 10)


class StandIn(Gpu):
    """A GPU as a tool has set it up. It equals the `Gpu` that it stands for."""

    launch: Callable[..., None] | None = None  # takes each launch, if the GPU is not there
    configs: Mapping[ConfigKey, KernelConfig] = {}  # in the place of the usual ones


_overrides: dict[str, Any] = {}


def gpu_of(device: torch.device) -> Gpu:
    """The device's GPU. This is the only way that a tool's `overriding` reaches the product."""
    if not _overrides:
        return _find(device)
    stand_in = StandIn(*_overrides.get("gpu") or _find(device))
    stand_in.launch, stand_in.configs = _overrides.get("launch"), _overrides.get("configs", {})
    return stand_in


@contextmanager
def overriding(**overrides: Any) -> Iterator[None]:
    """For tools: count every device as being on `gpu`, or set the fields of its `StandIn`."""
    global _overrides
    before, _overrides = _overrides, _overrides | overrides
    try:
        yield
    finally:
        _overrides = before


def _check_supported(arch: str) -> None:
    """Refuse a GPU on which the kernels' code may be wrong, and name one that we have not tried.

    The AMD configs and the corrections to the assembly hold for waves of 64 on two targets alone.
    NVIDIA's compiler gets no correction, so there only the speed is in doubt.
    """
    if arch in KNOWN_GPUS:
        return
    if arch.startswith("gfx") or int(arch.removeprefix("sm")) < 80:
        raise ValueError(
            f"nsa-rocm does not support {arch}. It runs on AMD's gfx942 (MI300) and gfx950 "
            "(MI350), and on NVIDIA's sm80 and later: choose another attention backend"
        )
    warnings.warn(
        f"nsa-rocm has not been tested on {arch}, and its kernel configs were timed on sm90: "
        "run `nsa-rocm doctor` and `nsa-rocm tune`",
        stacklevel=1,
    )


@cache
def _find(device: torch.device) -> Gpu:
    """Every use of a GPU starts here, so this is where a GPU or its Triton is refused."""
    if device.type != "cuda":
        return _INTERPRETER
    found = torch.cuda.get_device_properties(device)
    arch = found.gcnArchName.split(":")[0] if torch.version.hip else f"sm{found.major}{found.minor}"
    _check_supported(arch)
    switches.prepare()
    limits = triton.runtime.driver.active.utils.get_device_properties(device.index)
    return Gpu(arch, found.multi_processor_count, limits["max_shared_mem"])
