"""Record the launches that the product would make on a GPU that is not there."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from nsa_kernels.common.gpus import Gpu, overriding
from nsa_kernels.common.kernel_config import ConfigKey, KernelConfig, KeyedConfig

_ALIGNMENT = 16  # the only one that Triton tells apart


@dataclass(frozen=True)
class Pointer:
    """All that Triton asks of a tensor when it compiles. The methods have Triton's names."""

    dtype: torch.dtype
    misalignment: int
    storage_bytes: int

    def data_ptr(self) -> int:
        return self.misalignment

    def ptr_range(self) -> int:
        return self.storage_bytes


class RecordedLaunch(NamedTuple):
    """A launch without its data, which another process can compile."""

    gpu: Gpu
    module: str
    kernel: str
    key: ConfigKey
    config: KernelConfig
    arguments: tuple[Any, ...]  # with a `Pointer` for each tensor


def describe(
    gpu: Gpu, kernel: Any, config: KeyedConfig, arguments: tuple[Any, ...]
) -> RecordedLaunch:
    """Strip a launch of its data. `kernel` may be compiled or interpreted in this process."""
    module, name = kernel.fn.__module__, kernel.fn.__name__
    plain = KernelConfig(*config)
    return RecordedLaunch(gpu, module, name, config.key, plain, _without_data(arguments))


def _without_data(argument: Any) -> Any:
    if isinstance(argument, torch.Tensor):
        storage = argument.untyped_storage()
        address = storage.data_ptr() + argument.storage_offset() * argument.itemsize
        return Pointer(argument.dtype, int(address % _ALIGNMENT), storage.nbytes())
    if isinstance(argument, tuple):
        return getattr(argument, "_make", tuple)(map(_without_data, argument))
    return argument


@contextmanager
def recording(gpu: Gpu) -> Iterator[list[RecordedLaunch]]:
    """Yield a list that collects the launches, none of which runs. Meta tensors will do."""
    launches: list[RecordedLaunch] = []

    def record(kernel: Any, grid: tuple[int, ...], config: KeyedConfig, *arguments: Any) -> None:
        launches.append(describe(gpu, kernel, config, arguments))

    with overriding(gpu=gpu, launch=record):
        yield launches
