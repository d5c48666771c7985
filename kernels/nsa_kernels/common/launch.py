"""Launch a kernel with a config's options and compiler switches."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, lru_cache
from typing import Any

import triton
import triton.language as tl

from . import gpus
from .amd_assembly import stages_hook
from .kernel_config import LDS_LAYOUTS, KernelConfig

observer: ContextVar[Callable[..., None] | None] = ContextVar("observer", default=None)
"""If set, it is called after each launch with the compiled kernel, the grid and the arguments."""


@lru_cache(maxsize=None, typed=True)
def constant(value: int) -> tl.constexpr:
    """A shared `tl.constexpr`, for a field of a kernel's argument.

    Triton compares such fields in Python at each launch, unless it has seen the very same objects.
    """
    return tl.constexpr(value)


@cache
def _options(config: KernelConfig) -> dict[str, int]:
    options = {
        "num_warps": config.warps,
        "num_stages": config.stages,
        "maxnreg": config.max_registers,
        "waves_per_eu": config.waves,
        "matrix_instr_nonkdim": config.mfma,
        "kpack": config.kpack,
    }
    return {name: value for name, value in options.items() if value}


def launch(
    kernel: triton.JITFunction, grid: tuple[int, ...], config: KernelConfig, *arguments: Any
) -> None:
    """Run a kernel on the current GPU, or hand it to the stand-in for one."""
    if gpus.stand_in:
        gpus.stand_in.launch(kernel, grid, config, *arguments)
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
    # Not `knobs.amd.scope`, which also edits the environment and takes tens of microseconds.
    switches, runtime = vars(triton.knobs.amd), triton.knobs.runtime
    before, hook = switches.copy(), runtime.add_stages_inspection_hook
    # With buffer operations, Triton compiles a kernel for each set of arguments whose storage is
    # under 2 GiB, and a transposed load from such an argument does not compile at all.
    switches.update(LDS_LAYOUTS.get(config.lds, {}), use_buffer_ops=False)
    runtime.add_stages_inspection_hook = stages_hook
    try:
        return function(*arguments, **_options(config))
    finally:
        runtime.add_stages_inspection_hook = hook
        switches.clear()
        switches.update(before)
