"""Read a kernel's registers, spills, LDS and loops out of its AMD assembly."""

import re
from collections import Counter
from typing import Any, NamedTuple

from triton.compiler import CompiledKernel

from nsa_kernels.common.gpus import Gpu

from . import banks
from .barriers import unwaited_barriers

_REGISTERS, _REGISTER_STEP, _MOST_WAVES, _SIMDS = 512, 8, 8, 4
_LOAD = re.compile(r"(?:global|buffer|flat)_load_(?:lds_)?([a-z]+?)(?:x(\d))?(_|$)")
_LOAD_BYTES = {"ubyte": 1, "sbyte": 1, "ushort": 2, "sshort": 2, "short": 2, "dword": 4}


class Loop(NamedTuple):
    """One step of a loop that holds matrix instructions."""

    instructions: int
    matrix_opcodes: dict[str, int]
    loads: dict[int, int]  # from global memory, by their bytes for each lane
    guarded_exp: int  # exponentials that are wrapped in a range guard
    lds_addresses: int  # registers that address LDS and are computed anew in each step


class Code(NamedTuple):
    registers: int  # of one lane, accumulators included
    spills: int  # bytes of scratch memory, for each lane
    lds_bytes: int
    waves_per_simd: float  # as both registers and LDS allow
    loops: list[Loop]  # shortest first, so the unmasked loop precedes the masked one
    lds_layouts: list[str]
    lds_buffers: int  # the most tiles that a pipelined load keeps in LDS
    lds_cycles: banks.Cycles | None
    unwaited_barriers: list[int]  # the line numbers of the barriers that a write to LDS can pass
    hostcall: bool  # whether it asks the runtime for a buffer for calls to the host, or for a heap


def waves_for(registers: int) -> int:
    """How many waves of that many registers fit a SIMD."""
    return min(_MOST_WAVES, _REGISTERS // (-(-registers // _REGISTER_STEP) * _REGISTER_STEP))


def read(kernel: CompiledKernel, gpu: Gpu) -> Code:
    text, ir, lds = kernel.asm["amdgcn"], kernel.asm["ttgir"], kernel.metadata.shared
    registers = _number(text, r"\.amdhsa_next_free_vgpr")
    waves, warps = waves_for(registers), kernel.metadata.num_warps
    programs = min(waves * _SIMDS // warps, gpu.shared_bytes // max(lds, 1))
    buffers = re.findall(r"local_alloc : \(\) -> !ttg\.memdesc<(\d+)x\d+x\d+x", ir)
    return Code(
        registers=_number(text, r"\.vgpr_count:"),
        spills=_number(text, r"\.private_segment_fixed_size:"),
        lds_bytes=lds,
        waves_per_simd=programs * warps / _SIMDS,
        loops=sorted(map(read_loop, matrix_loops(text)), key=lambda loop: loop.instructions),
        lds_layouts=_layouts(ir),
        lds_buffers=max(map(int, buffers), default=0),
        lds_cycles=banks.loop_cycles(kernel.asm["llir"], gpu.arch),
        unwaited_barriers=unwaited_barriers(text),
        hostcall="hidden_hostcall_buffer" in text or "hidden_heap" in text,
    )


def _number(text: str, label: str) -> int:
    if (found := re.search(label + r"\s+(\d+)", text)) is None:
        raise ValueError(f"this Triton's assembly has no {label}")
    return int(found[1])


def matrix_loops(text: str) -> list[list[str]]:
    """The instructions of each innermost loop that multiplies matrices, from LLVM's notes."""
    loops: dict[str, list[str]] = {}
    label, loop, headers = "", None, []
    for line in text.splitlines():
        if block := re.match(r"\.L(BB\w+):|; %bb\.\d+:", line):
            label, loop = block[1], None
        if "Inner Loop Header:" in line:
            loop = loops.setdefault(label, [])
            headers.append(label)
        elif inside := re.search(r"in Loop: Header=(\w+)", line):
            loop = loops.setdefault(inside[1], [])
        elif loop is not None and re.match(r"\s+[a-z]", line):
            loop.append(line.split(";")[0].strip())
    inner = (loops[label] for label in headers)
    return [loop for loop in inner if any(line.startswith("v_mfma") for line in loop)]


def read_loop(lines: list[str]) -> Loop:
    opcodes = Counter(line.split()[0] for line in lines)
    loads: Counter[int] = Counter()
    for opcode, count in opcodes.items():
        if load := _LOAD.match(opcode):
            loads[_LOAD_BYTES[load[1]] * int(load[2] or 1)] += count
    return Loop(
        instructions=len(lines),
        matrix_opcodes={name: count for name, count in opcodes.items() if "v_mfma" in name},
        loads=dict(sorted(loads.items(), reverse=True)),
        guarded_exp=sum(count for name, count in opcodes.items() if "v_ldexp_f32" in name),
        lds_addresses=_recomputed_addresses(lines),
    )


def _recomputed_addresses(lines: list[str]) -> int:
    """Count the results of integer arithmetic in the loop that an LDS access takes as address."""
    writer: dict[str, int] = {}
    computed = set()
    for step in range(2):  # the second sees what the end of the first left behind
        for index, line in enumerate(lines):
            opcode, *operands = line.replace(",", " ").split()
            if re.match(r"ds_(read|write)", opcode):
                address = operands[1 if opcode.startswith("ds_read") else 0]
                if step and address in writer:
                    computed.add(writer[address])
            elif opcode.startswith("v_accvgpr") or opcode.startswith("v_mov"):
                writer.pop(operands[0], None)
            elif opcode.startswith("v_") and operands:
                writer[operands[0]] = index
    return len(computed)


def _layouts(ir: str) -> list[str]:
    """The layouts of the tiles that pass through LDS."""
    names = {"swizzled_shared": "swizzled", "padded_shared": "padded"}
    names |= {"amd_rotating_shared": "rotating", "shared_linear": "linear"}
    found = set()
    for kind, settings in re.findall(r"^#shared\d* = #ttg\.(\w+)<(.*)", ir, re.MULTILINE):
        found.add("plain" if "maxPhase = 1," in settings else names.get(kind, kind))
    return sorted(found)


def arguments(kernel: CompiledKernel) -> list[dict[str, Any]]:
    """The code object's arguments, in order. Triton adds the last ones, for its own scratch."""
    ir = kernel.asm["ttir"]
    signature = ir[ir.index("tt.func public") :].partition("\n")[0]
    declared = re.findall(r"%([\w.$-]+): (!tt\.ptr<\w+>|\w+)", signature)
    slots = re.findall(
        r"\.offset:\s+(\d+)\s+\.size:\s+(\d+)\s+\.value_kind:\s+(\w+)", kernel.asm["amdgcn"]
    )
    declared += [(None, kind) for _, _, kind in slots[len(declared) :]]
    return [
        {"name": name, "type": kind.removeprefix("!tt."), "offset": int(offset), "bytes": int(size)}
        for (name, kind), (offset, size, _) in zip(declared, slots, strict=True)
    ]
