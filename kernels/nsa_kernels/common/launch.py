"""Launch a kernel with a config's options and compiler switches."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, lru_cache
from typing import Any

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from . import switches
from .kernel_config import KernelConfig, KeyedConfig

observer: ContextVar[Callable[..., None] | None] = ContextVar("observer", default=None)
"""If set, it is called after each launch with the compiled kernel, the grid and the arguments."""


@lru_cache(maxsize=None, typed=True)
def constant(value: int) -> tl.constexpr:
    """A shared `tl.constexpr`, for a field of a kernel's argument.

    Triton compares such fields in Python at each launch, unless it has seen the very same objects.
    """
    return tl.constexpr(value)


@triton.constexpr_function
def goes_to_ptxas() -> bool:
    """On a machine with an NVIDIA GPU, `is_cuda` holds in Triton's interpreter too."""
    return is_cuda() and not triton.knobs.runtime.interpret


@cache
def _settings(config: KernelConfig) -> tuple[dict[str, int], dict[str, Any]]:
    """A config's launch options, and its switches."""
    switches.prepare()
    options = {
        "enable_fp_fusion": True,  # the default only up to Triton 3.9
        "num_warps": config.warps,
        "num_stages": config.stages,
        "maxnreg": config.max_registers,
        "waves_per_eu": config.waves,
        "matrix_instr_nonkdim": config.mfma,
        "kpack": config.kpack,
    }
    given = {name: value for name, value in options.items() if value}
    return given, switches.values_for(config.lds)


def launch(
    kernel: triton.JITFunction, grid: tuple[int, ...], config: KernelConfig, *arguments: Any
) -> None:
    """Run a kernel on the current GPU, or hand it to the stand-in for one."""
    if isinstance(config, KeyedConfig):
        config.launch(kernel, grid, config, *arguments)
        return
    compiled = call_triton(kernel[grid], config, arguments)
    if note := observer.get():
        note(compiled, grid, arguments)


def call_triton(
    function: Callable[..., Any], config: KernelConfig, arguments: tuple[Any, ...]
) -> Any:
    """Call what launches or compiles a kernel, with the config's options and compiler switches.

    A kernel whose config names an LDS layout must take that name as a constant as well. Triton has
    no launch option for it, and would otherwise reuse the code of another layout.
    """
    options, values = _settings(config)
    token = switches.in_force.set(values)
    try:
        return function(*arguments, **options)
    finally:
        switches.in_force.reset(token)
