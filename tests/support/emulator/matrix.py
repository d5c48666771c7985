"""MFMA: a wave computes D = A @ B + C, on matrices that are spread over its lanes.

With results of M x M, where M is 16 or 32, a wave has 64 / M groups of M lanes.

    A, B    Lane l holds row l % M of A and column l % M of B. Its group has one run of the K axis.
    C, D    Lane l holds column l % M. The rows are dealt to the groups four at a time, so register
            r of group g is row r % 4 + 4 * g + 4 * groups * (r // 4).
"""

import numpy as np

from .bits import F16, F32, I8, U8, U16, type_of
from .formats import FP8, from_bf16
from .opcodes import implements
from .operands import read
from .parsing import Constant
from .state import LANES

_ELEMENTS = {
    "f32": lambda words: words.view(F32),
    "f16": lambda words: words.view(F16).astype(F32),
    "bf16": lambda words: from_bf16(words.view(U16)),
    "i8": lambda words: words.view(I8).astype(F32),  # float32 holds a sum of 64 products exactly
}


def _decoded(waves, element, words):
    if element in _ELEMENTS:
        return _ELEMENTS[element](words)
    return FP8[waves.program.arch, "fp8"].decode(words.view(U8))


def _factor(waves, operand, element, size):
    """A, or B transposed, as [wave, M, K]."""
    words = waves.vector_run(operand).reshape(operand.count, -1, LANES // size, size)
    rows = np.ascontiguousarray(words.transpose(1, 3, 2, 0))  # [wave, M, group, register]
    return _decoded(waves, element, rows.reshape(len(rows), size, -1))


def _spread(matrix):
    """[wave, M, M] as [register, wave, lane]."""
    count, size, _ = matrix.shape
    dealt = matrix.reshape(count, -1, LANES // size, 4, size)  # [wave, r // 4, g, r % 4, column]
    return dealt.transpose(1, 3, 0, 2, 4).reshape(-1, count, LANES)


@implements(
    "v_mfma_f32_{16x16x4,32x32x2}_f32",
    "v_mfma_f32_{16x16x16,32x32x8,16x16x32,32x32x16}_{f16,bf16}",
    "v_mfma_i32_{16x16x32,32x32x16,16x16x64,32x32x32}_i8",
    "v_mfma_f32_{16x16x32,32x32x16}_fp8_fp8",
    "v_mfma_f32_{16x16x128,32x32x64}_f8f6f4",  # with no modifier, both factors are fp8
)
def multiply(waves, instruction):
    """An MFMA ignores EXEC. The order in which the products are summed is numpy's."""
    _, _, total_type, shape, element, *_ = instruction.opcode.split("_")
    dtype, size = type_of(total_type), int(shape[:2])
    d, a, b, c = instruction.operands
    product = _factor(waves, a, element, size) @ _factor(waves, b, element, size).swapaxes(1, 2)
    addend = read(waves, c, dtype) if isinstance(c, Constant) else waves.vector_run(c).view(dtype)
    total = _spread(product).astype(dtype, copy=False) + addend
    np.copyto(waves.vector_run(d).view(dtype), total, where=waves.running)
