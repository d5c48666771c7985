"""Stands in for an AMD GPU: the product plans for it, and its launches run in the emulator."""

from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple

import torch

from nsa_backend._tools.harness.launches import RecordedLaunch, describe
from nsa_kernels.common.gpus import KNOWN_GPUS, overriding
from nsa_kernels.variants import VARIANTS

from . import dispatch
from .compiler import compiled
from .errors import Fault

TARGETS = "gfx942", "gfx950"


class Run(NamedTuple):
    launch: RecordedLaunch
    hash: str  # of the compiled kernel
    executed: Counter  # for each opcode, how many times a wave ran it

    @property
    def did_work(self):
        """Whether it stored a result, and multiplied matrices if its variant has such a loop."""
        stored = any(opcode.startswith("global_store") for opcode in self.executed)
        multiplied = any(opcode.startswith("v_mfma") for opcode in self.executed)
        return stored and (multiplied or not VARIANTS[self.launch.key.variant].reads)


def working_variants(runs):
    return {run.launch.key.variant for run in runs if run.did_work}


@contextmanager
def emulating(arch, units=2, edit=None):
    """Run the product's launches on CPU tensors as `arch` code, and yield a growing list of them.

    Args:
        units: The compute units to plan for. With few, short contexts still go round the loops.
        edit: For planting faults. It gets a kernel's name and assembly, and returns assembly.
    """
    gpu, runs = KNOWN_GPUS[arch]._replace(units=units), []

    def launch(kernel, grid, config, *arguments):
        described = describe(gpu, kernel, config, arguments)
        code = compiled(described)
        program = dispatch.load(edit(described.kernel, code.assembly) if edit else code.assembly)
        variables = list(_variables(code.signature.keys(), code.signature.values(), arguments))
        if code.lds_bytes > gpu.shared_bytes:
            raise Fault(f"{program.name} needs {code.lds_bytes} bytes of LDS, more than {arch} has")
        executed = dispatch.run(program, grid, code.waves, code.lds_bytes, variables)
        runs.append(Run(described, code.hash, executed))

    with overriding(gpu=gpu, launch=launch), _poisoning_new_tensors():
        yield runs


def _variables(names, types, values):
    """The name, type and value of each argument that is not a constant, with tuples flattened."""
    for name, kind, value in zip(names, types, values, strict=True):
        if isinstance(kind, tuple):
            fields = getattr(value, "_fields", range(len(value)))
            yield from _variables([f"{name}.{field}" for field in fields], kind, value)
        elif kind != "constexpr":
            yield name, kind, value


@contextmanager
def _poisoning_new_tensors():
    """In its deterministic mode, PyTorch fills `empty` tensors with NaN or the largest integer."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)
