"""Loads, stores and atomics, on global memory, scratch and LDS.

Data travels as bytes [access, size], with one access for each active lane.
"""

import numpy as np

from .bits import I32, I64, U8, U32, U64, UNSIGNED
from .errors import Fault, Unsupported
from .opcodes import implements
from .operands import read
from .parsing import M0
from .state import LANE, LANES

_SIZES = {"byte": 1, "ubyte": 1, "sbyte": 1, "short": 2, "ushort": 2, "sshort": 2, "dword": 4}
_SIZES |= {f"dwordx{n}": 4 * n for n in (2, 3, 4, 8, 16)}
_SIZES |= {f"{kind}{n}": n // 8 for kind in "bui" for n in (8, 16, 32, 64, 96, 128)}
_SIGNED = "sbyte", "sshort", "i8", "i16"
_GLOBAL_MODIFIERS = "offset", "sc0", "sc1", "nt"  # the last three steer caches, and there are none


def _size(instruction):
    return next(_SIZES[word] for word in instruction.opcode.split("_") if word in _SIZES)


def _offset(instruction):
    return instruction.modifiers.get("offset", 0)


def _of_active(waves, values):
    return np.broadcast_to(values, waves.active.shape)[waves.active]


def _to_registers(waves, instruction, data):
    """Put each active lane's bytes in the first operand. Fewer than four are extended."""
    result, size = instruction.operands[0], data.shape[1]
    if size < 4:
        data = data.view(f"i{size}" if instruction.opcode.endswith(_SIGNED) else f"u{size}")
        data = data.astype(I32)
    for register, words in zip(waves.vector_run(result), data.view(U32).T, strict=True):
        register[waves.active] = words


def _from_registers(waves, instruction, source):
    """Each active lane's bytes of `source`."""
    words = [register[waves.active] for register in waves.vector_run(source)]
    first = 2 if instruction.opcode.endswith("_d16_hi") else 0
    return np.stack(words, axis=1).view(U8)[:, first : first + _size(instruction)]


# Global memory


@implements("s_load_dword{,x2,x4,x8,x16}", modifiers=["offset"])
def load_scalar(waves, instruction):
    """The hardware ignores the two lowest bits of the address."""
    result, base, offset = instruction.operands
    addresses = read(waves, base, I64) + read(waves, offset, I32) + _offset(instruction) & ~3
    data = waves.memory.load(addresses[waves.running], _size(instruction))
    for nth, words in enumerate(data.view(U32).T):
        waves.sgprs[result.first + nth][waves.running] = words


def _addresses(waves, instruction, vector, base):
    """`vector` is a 64-bit address if `base` is off, and otherwise an unsigned 32-bit offset."""
    addresses = waves.read(vector) if base == "off" else read(waves, base, U64) + waves.read(vector)
    return addresses[waves.active].view(I64) + _offset(instruction)


@implements(
    "global_load_{ubyte,sbyte,ushort,sshort,dword,dwordx2,dwordx3,dwordx4}",
    modifiers=_GLOBAL_MODIFIERS,
)
def load(waves, instruction):
    addresses = _addresses(waves, instruction, *instruction.operands[1:])
    _to_registers(waves, instruction, waves.memory.load(addresses, _size(instruction)))


@implements(
    "global_store_{byte,short}{,_d16_hi}",
    "global_store_dword{,x2,x3,x4}",
    modifiers=_GLOBAL_MODIFIERS,
)
def store(waves, instruction):
    vector, source, base = instruction.operands
    addresses = _addresses(waves, instruction, vector, base)
    waves.memory.store(addresses, _from_registers(waves, instruction, source))


@implements("global_atomic_add{,_x2}", modifiers=["offset", "sc1"])
def add_atomically(waves, instruction):
    """Only the form without sc0, which returns nothing."""
    vector, source, base = instruction.operands
    dtype = UNSIGNED[4 * source.count]
    addresses, which = np.unique(_addresses(waves, instruction, vector, base), return_inverse=True)
    totals = waves.memory.load(addresses, dtype.itemsize)
    np.add.at(totals.view(dtype)[:, 0], which, waves.read(source)[waves.active])
    waves.memory.store(addresses, totals)


@implements("global_load_lds_dword{,x4}", modifiers=_GLOBAL_MODIFIERS)
def load_into_lds(waves, instruction):
    """The lanes' data lands side by side, from M0 on. The offset applies on both sides."""
    size = _size(instruction)
    data = waves.memory.load(_addresses(waves, instruction, *instruction.operands), size)
    offsets = _of_active(waves, waves.read(M0) + _offset(instruction) + size * LANE)
    waves.lds.store(_of_active(waves, waves.workgroup), offsets, data)


# Scratch


def _spill_slots(waves, instruction, register):
    if instruction.operands.count("off") != 2:
        raise Unsupported("scratch memory at an address in a register")
    first = _offset(instruction) // 4
    if first + register.count > len(waves.scratch):
        raise Fault(f"offset {_offset(instruction)} is outside scratch memory")
    return waves.scratch[first : first + register.count]


@implements("scratch_store_dword{,x2,x3,x4}", modifiers=["offset"])
def spill(waves, instruction):
    source = instruction.operands[1]
    slots = _spill_slots(waves, instruction, source)
    np.copyto(slots, waves.vector_run(source), where=waves.active)


@implements("scratch_load_dword{,x2,x3,x4}", modifiers=["offset"])
def reload(waves, instruction):
    result = instruction.operands[0]
    slots = _spill_slots(waves, instruction, result)
    np.copyto(waves.vector_run(result), slots, where=waves.active)


# LDS


def _lds_offsets(waves, instruction, address):
    """The active lanes' offsets, for the one access of an instruction or for each of its two."""
    base, kind = waves.read(address)[waves.active], instruction.opcode.split("_")[1]
    if "2" not in kind:
        return [(base + _offset(instruction)).astype(I64)]
    step = _size(instruction) * (64 if kind.endswith("st64") else 1)
    return [(base + step * instruction.modifiers.get(f"offset{n}", 0)).astype(I64) for n in (0, 1)]


def _read_lds(waves, instruction):
    workgroups, size = _of_active(waves, waves.workgroup), _size(instruction)
    accesses = _lds_offsets(waves, instruction, instruction.operands[1])
    return np.hstack([waves.lds.load(workgroups, offsets, size) for offsets in accesses])


@implements("ds_read_{u8,i8,u16,i16,b32,b64,b96,b128}", modifiers=["offset"])
@implements("ds_read2{,st64}_{b32,b64}", modifiers=["offset0", "offset1"])
def read_lds(waves, instruction):
    _to_registers(waves, instruction, _read_lds(waves, instruction))


@implements("ds_read_b64_tr_{b8,b16}", modifiers=["offset"])
def read_lds_transposed(waves, instruction):
    """Each 16 lanes read a matrix of 16 columns in row order, and each lane keeps one column."""
    if (waves.active.sum(1) % LANES).any():
        raise Fault("a transposing read needs every lane to be active")
    element = UNSIGNED[1 if instruction.opcode.endswith("b8") else 2]
    matrices = _read_lds(waves, instruction).view(element).reshape(-1, 8 // element.itemsize, 16)
    columns = np.ascontiguousarray(matrices.swapaxes(1, 2))
    _to_registers(waves, instruction, columns.view(U8).reshape(-1, 8))


@implements("ds_write_{b8,b16}{,_d16_hi}", "ds_write_{b32,b64,b96,b128}", modifiers=["offset"])
@implements("ds_write2{,st64}_{b32,b64}", modifiers=["offset0", "offset1"])
def write_lds(waves, instruction):
    address, *data = instruction.operands
    workgroups = _of_active(waves, waves.workgroup)
    for offsets, source in zip(_lds_offsets(waves, instruction, address), data, strict=True):
        waves.lds.store(workgroups, offsets, _from_registers(waves, instruction, source))


@implements("ds_add_u32", modifiers=["offset"])
def add_in_lds(waves, instruction):
    """Lanes that name one word all add to it. Only the form that returns nothing."""
    address, source = instruction.operands
    (offsets,) = _lds_offsets(waves, instruction, address)
    waves.lds.add(_of_active(waves, waves.workgroup), offsets, waves.read(source)[waves.active])
