"""Set Triton's switches for our AMD kernels alone, and check that Triton heeds them.

Triton keeps its switches, or *knobs*, for the whole process. Those that we need are changed to
answer from a context variable first, so that no other thread or kernel sees our values.
"""

import threading
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, NoReturn

import torch
import triton
import triton.language as tl

from . import amd_assembly
from .kernel_config import LDS_LAYOUTS

_HOOK = "add_stages_inspection_hook"
SWITCHES = {  # each one's group in `triton.knobs`, and what we need it for
    "use_buffer_ops": ("amd", "to compile the same code for a cache of any size"),
    "use_async_copy": ("amd", "to choose the layout of tiles in LDS"),
    "use_in_thread_transpose": ("amd", "to choose the layout of tiles in LDS"),
    _HOOK: ("runtime", "to correct the assembly"),
    "always_compile": ("compilation", "to check the other switches"),
}

in_force: ContextVar[Mapping[str, Any]] = ContextVar("switches", default={})  # noqa: B039
"""The switches that this thread has set, by name."""

_installing = threading.Lock()


def values_for(lds: str) -> dict[str, Any]:
    """The switches of a kernel whose config names this LDS layout, or none."""
    # With buffer operations, Triton compiles a kernel for each set of arguments whose storage is
    # under 2 GiB, and a transposed load from such an argument does not compile at all.
    return {**LDS_LAYOUTS.get(lds, {}), "use_buffer_ops": False, _HOOK: amd_assembly.stages_hook}


class _PlainKnob:
    """A descriptor for a knob that Triton keeps as a plain attribute."""

    def __init__(self, name: str, default: Any) -> None:
        self.name, self._default = name, default

    def __get__(self, group: object, kind: type | None = None) -> Any:
        return vars(group).get(self.name, self._default)

    def __set__(self, group: object, value: Any) -> None:
        vars(group)[self.name] = value

    def __delete__(self, group: object) -> None:
        vars(group).pop(self.name, None)


class _OursFirst:
    """Mixed into a knob's own descriptor, which Triton's `scope` and `reset` find by its class."""

    name: str

    def __get__(self, group: object, kind: type | None = None) -> Any:
        if self.name in (ours := in_force.get()):
            return ours[self.name]
        return super().__get__(group, kind)  # type: ignore[misc]


def _refuse(lack: str, purpose: str) -> NoReturn:
    raise ValueError(
        f"Triton {triton.__version__} {lack}, which nsa-rocm needs on AMD GPUs {purpose}. "
        "Use Triton 3.7 or 3.8."
    )


def _refuse_switch(verb: str, name: str) -> NoReturn:
    group, purpose = SWITCHES[name]
    _refuse(f"{verb} knobs.{group}.{name}", purpose)


def _install(name: str) -> None:
    kind = type(getattr(triton.knobs, SWITCHES[name][0], None))
    if name not in vars(kind):
        _refuse_switch("lacks", name)
    if isinstance(knob := vars(kind)[name], _OursFirst):
        return
    if not hasattr(knob, "__get__"):
        knob = _PlainKnob(name, knob)
    changed: object = object.__new__(type(type(knob).__name__, (_OursFirst, type(knob)), {}))
    vars(changed).update(vars(knob))
    setattr(kind, name, changed)


@triton.jit
def _probe_kernel(numbers: tl.tensor) -> None:
    """Is compiled and never run. It has a load and a barrier."""
    offsets = tl.arange(0, 256)
    loaded = tl.load(numbers + offsets)
    tl.debug_barrier()
    tl.store(numbers + 255 - offsets, loaded)


class _Watched(dict[str, Any]):
    """Switches that note which of them Triton has not yet read."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.unread = set(values)

    def __getitem__(self, name: str) -> Any:
        self.unread.discard(name)
        return super().__getitem__(name)


def _probe() -> None:
    """Compile a small kernel as ours are compiled, and refuse a Triton that ignores a switch."""
    texts: list[str] = []

    def keep(generate: Callable[..., str], llvm_ir: str, metadata: dict[str, Any]) -> str:
        texts.extend([llvm_ir, generate(llvm_ir, metadata)])
        return texts[-1]

    def hook(backend: object = None, stages: Any = None, *_: object) -> tuple[str, str]:
        key = amd_assembly.stages_hook(backend, stages)
        if stages is not None and amd_assembly.STAGE in stages:
            stages[amd_assembly.STAGE] = partial(keep, stages[amd_assembly.STAGE])
        return key

    watched = _Watched(values_for("swizzled") | {_HOOK: hook, "always_compile": True})
    token = in_force.set(watched)
    try:
        # A new function, since Triton would not compile again one that it has in memory.
        kernel = triton.jit(_probe_kernel.fn)
        kernel.warmup(torch.float32, grid=(1,), waves_per_eu=2, enable_fp_fusion=True)
    finally:
        in_force.reset(token)

    for name in sorted(watched.unread):
        _refuse_switch("ignores", name)
    if not texts:
        _refuse_switch(f"runs no {amd_assembly.STAGE} stage through", _HOOK)
    llvm_ir, assembly = texts
    if "buffer_load" in assembly:
        _refuse_switch("ignores", "use_buffer_ops")
    for landmark in amd_assembly.missing_landmarks(llvm_ir, assembly):
        _refuse(f"writes no {landmark}", SWITCHES[_HOOK][1])


@cache
def _prepare_for(target: object) -> None:
    with _installing:
        for name in SWITCHES:
            _install(name)
    _probe()


def prepare() -> None:
    """If Triton compiles for an AMD GPU, make it heed `in_force`, or raise with what it lacks."""
    if isinstance(_probe_kernel, triton.JITFunction):  # and so is not interpreted
        target = triton.runtime.driver.active.get_current_target()
        if target.backend == "hip":
            _prepare_for(target)
