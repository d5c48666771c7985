"""Corrections to the assembly that Triton makes for AMD GPUs, before it is assembled."""

import hashlib
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

Stage = Callable[[str, dict[str, Any]], str]
"""A step of Triton's compiler. It takes the last step's text and the kernel's metadata."""

STAGE = "amdgcn"  # the one that turns LLVM IR into assembly

_VERSION = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
_UNGUARDED_BARRIER = re.compile(r"(?<!lgkmcnt\(0\)\n)^\ts_barrier$", re.MULTILINE)
_SCRATCH = re.compile(r"\.private_segment_fixed_size:\s+[1-9]")
_WAVES = re.compile(r'"amdgpu-waves-per-eu"="(\d+), ?\d+"')
_KERNEL_ATTRIBUTE = '"amdgpu-flat-work-group-size"'  # of the kernel, and of no other function
_PRINTS = re.compile(r"@__ockl_\w*(?:printf|hostcall)")


def wait_at_barriers(assembly: str) -> str:
    """Make each wave finish its LDS (shared memory) accesses before it enters a barrier.

    Triton asks for that wait. LLVM drops it where a loop ends with a write to LDS and begins with
    the barrier, and another wave could then read the tile too early.
    """
    return _UNGUARDED_BARRIER.sub("\ts_waitcnt lgkmcnt(0)\n\ts_barrier", assembly)


def without_spills(generate: Stage, llvm_ir: str, metadata: dict[str, Any]) -> str:
    """Generate assembly, lowering the occupancy (waves per SIMD) until no register spills.

    Configs are tuned for plain attention, and some leave no register for an option such as ALiBi.
    """
    assembly, asked = generate(llvm_ir, metadata), _WAVES.search(llvm_ir)
    for waves in range(int(asked[1]) - 1 if asked else 0, 0, -1):
        if not _SCRATCH.search(assembly):
            break
        roomier = _WAVES.sub(f'"amdgpu-waves-per-eu"="{waves},{waves}"', llvm_ir)
        assembly = generate(roomier, metadata)
    return assembly


def without_hostcalls(llvm_ir: str) -> str:
    """Declare that the kernel needs no buffer for calls to the host, and no heap.

    LLVM cannot tell that of a kernel that loads straight into LDS. HIP is reported to refuse a
    kernel that asks for the buffer where PCIe atomics are missing, as on virtual GPUs.
    """
    if _PRINTS.search(llvm_ir):  # as an assertion does, under TRITON_DEBUG
        return llvm_ir
    declared = f'"amdgpu-no-hostcall-ptr" "amdgpu-no-heap-ptr" {_KERNEL_ATTRIBUTE}'
    return llvm_ir.replace(_KERNEL_ATTRIBUTE, declared)


def missing_landmarks(llvm_ir: str, assembly: str) -> list[str]:
    """What the corrections look for and do not find, in a kernel with a barrier and `waves`."""
    found = {
        "amdgpu-waves-per-eu": _WAVES.search(llvm_ir),
        "amdgpu-flat-work-group-size": _KERNEL_ATTRIBUTE in llvm_ir,
        "private_segment_fixed_size": ".private_segment_fixed_size:" in assembly,
        "s_barrier": "\n\ts_barrier\n" in assembly,
    }
    return [landmark for landmark, present in found.items() if not present]


def _corrected(generate: Stage, llvm_ir: str, metadata: dict[str, Any]) -> str:
    return wait_at_barriers(without_spills(generate, without_hostcalls(llvm_ir), metadata))


def stages_hook(
    backend: object = None, stages: dict[str, Stage] | None = None, *_: object
) -> tuple[str, str]:
    """Triton's `add_stages_inspection_hook`. Called without stages, it only gives a cache key."""
    if stages is not None and STAGE in stages:
        stages[STAGE] = partial(_corrected, stages[STAGE])
    return _VERSION, _VERSION
