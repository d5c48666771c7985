"""An emulator of gfx942 and gfx950, for the assembly text that Triton emits. See docs/testing.md.

From a launch to its result:

    device       sends the product's launches here; start with `emulating`
    compiler     compiles them, in a process for each target
    parsing      turns assembly text into a `Program`
    dispatch     runs a program on a grid: arguments, workgroups, the order of waves

The machine:

    state        the registers of the waves
    storage      the launch's tensors and LDS, with their bounds
    opcodes      which function runs an opcode, and which modifiers it understands
    operands     reading sources and writing results, with SDWA and DPP
    bits         integer types and bit operations
    formats      bfloat16 and fp8
    errors       `Fault` and `Unsupported`

The instructions are in scalar, vector, packed, conversions, lanes, matrix and memory.

For vLLM, worker serves through the emulator, and engine is how a test starts and questions it.
"""
