"""The readers of AMD code, on texts whose answers are known."""

import pytest

from nsa_backend._tools.amd import assembly, banks, rules
from nsa_backend._tools.amd.barriers import unwaited_barriers
from nsa_kernels.common.amd_assembly import wait_at_barriers
from nsa_kernels.common.gpus import KNOWN_GPUS
from nsa_kernels.common.kernel_config import ConfigKey, KernelConfig, Shape

LOOPS = """
.LBB0_1:                                ; =>This Inner Loop Header: Depth=1
	v_add_u32_e32 v1, v2, v3
	s_cbranch_scc1 .LBB0_1
.LBB0_2:                                ;   in Loop: Header=BB0_3 Depth=1
	v_mfma_f32_16x16x16_bf16 v[0:3], v[4:5], v[6:7], v[0:3]
	v_xor_b32_e32 v9, v10, v11
.LBB0_3:                                ; =>This Inner Loop Header: Depth=1
	.loc	1 2 3
	global_load_dwordx4 v[4:7], v[12:13], off
	buffer_load_ushort v14, v15, s[0:3], 0 offen
; %bb.4:                                ;   in Loop: Header=BB0_3 Depth=1
	ds_write_b128 v8, v[4:7] offset:16
	ds_read_b64 v[4:5], v9
	ds_read_b64 v[6:7], v9 offset:8
.LBB0_5:
	s_endpgm
"""


def test_a_loop_is_all_its_blocks_wherever_they_lie():
    (lines,) = assembly.matrix_loops(LOOPS)
    assert assembly.read_loop(lines) == (7, {"v_mfma_f32_16x16x16_bf16": 1}, {16: 1, 2: 1}, 0, 1)


def test_addresses_that_only_bf16_computes_anew_are_a_fault():
    def code(text):
        loops = [assembly.read_loop(lines) for lines in assembly.matrix_loops(text)]
        return assembly.Code(100, 0, 0, 4, loops, [], 0, None, [], False)

    launch = (
        KNOWN_GPUS["gfx942"],
        ConfigKey("decode", Shape(32, 32, 2, 2), 16),
        KernelConfig(16, 16, warps=2),
    )
    anew, hoisted = code(LOOPS), code(LOOPS.replace("v_xor_b32_e32 v9", "v_xor_b32_e32 v20"))
    assert rules.faults(*launch, anew, hoisted) == ["LDS addresses that fp16 hoists"]
    assert rules.faults(*launch, hoisted, anew) == rules.faults(*launch, anew, anew) == []


def test_each_loop_of_the_draw_is_held_to_its_own_loads():
    key, config = (
        ConfigKey("sparse_decode", Shape(128, 128, 2, 2), 16),
        KernelConfig(16, 2048, warps=4),
    )
    scan = assembly.Loop(180, {"v_mfma_i32_16x16x32_i8": 16}, {16: 4}, 0, 0)
    gather = assembly.Loop(700, {"v_mfma_f32_16x16x16_bf16": 16}, {16: 8, 4: 44}, 0, 12)

    def code(*loops):
        return assembly.Code(200, 0, 1 << 14, 2, list(loops), [], 0, None, [], False)

    def faults(*loops, fp16=None):
        return rules.faults(KNOWN_GPUS["gfx942"], key, config, code(*loops), fp16)

    assert faults(scan, gather) == faults(gather, scan, fp16=code(scan, gather)) == []
    assert faults(scan) == faults(gather) == ["a loop with no MFMA"]
    assert faults(scan._replace(loads={16: 2, 8: 4}), gather) == ["narrow loads"]
    assert faults(scan, gather._replace(loads={16: 4, 4: 60})) == ["narrow loads"]


WRITE, READ, BARRIER = "ds_write_b32 v1, v2", "ds_read_b32 v3, v1", "s_barrier"


@pytest.mark.parametrize(
    ("lines", "unwaited"),
    [
        ([WRITE, BARRIER], [2]),
        ([READ, BARRIER], []),
        ([WRITE, "s_waitcnt vmcnt(0)", BARRIER], [3]),
        ([WRITE, "s_waitcnt vmcnt(1) lgkmcnt(0)", BARRIER], []),
        ([WRITE, "s_waitcnt lgkmcnt(1)", BARRIER], [3]),
        ([WRITE, READ, "s_waitcnt lgkmcnt(1)", BARRIER], []),
        ([WRITE, WRITE, "s_waitcnt lgkmcnt(1)", BARRIER], [4]),
        ([WRITE, "s_load_dword s1, s[2:3], 0", "s_waitcnt lgkmcnt(1)", BARRIER], [4]),
        ([".LBB0_1:", BARRIER, WRITE, "s_cbranch_scc1 .LBB0_1", "s_endpgm", BARRIER], [2]),
        ([WRITE, "s_cbranch_execz .LBB0_1", "s_waitcnt lgkmcnt(0)", ".LBB0_1:", BARRIER], [5]),
        ([WRITE, "s_branch .LBB0_1", BARRIER, ".LBB0_1:", "s_endpgm"], []),
    ],
)
def test_barriers_that_a_write_can_pass(lines, unwaited):
    text = "".join(line + "\n" if line.endswith(":") else f"\t{line}\n" for line in lines)
    assert unwaited_barriers(text) == unwaited
    assert unwaited_barriers(wait_at_barriers(text)) == []


@pytest.mark.parametrize(
    ("arch", "size", "stride", "cycles"),
    [
        ("gfx942", 4, 4, (2, 2)),
        ("gfx942", 4, 0, (2, 2)),  # a broadcast
        ("gfx942", 4, 8, (2, 4)),
        ("gfx942", 4, 128, (2, 64)),  # one bank
        ("gfx942", 4, 132, (2, 2)),  # padded
        ("gfx942", 16, 16, (8, 8)),
        ("gfx942", 16, 256, (8, 64)),
        ("gfx950", 16, 16, (4, 4)),
        ("gfx950", 8, 128, (2, 32)),  # two of the 64 banks' pairs
    ],
)
def test_strided_reads(arch, size, stride, cycles):
    assert banks.access_cycles(arch, [lane * stride for lane in range(64)], size, False) == cycles


KERNEL = """
define amdgpu_kernel void @k(i32 %0) {
  %lane = tail call i32 @llvm.amdgcn.workitem.id.x(), !dbg !1
  %row = shl nuw i32 %lane, 7
  %low-bits = and i32 %lane, 31
  %twist = mul i32 %low-bits, TWIST
  %at = xor i32 %row, %twist
  store i32 0, ptr addrspace(3) @global_smem, align 4
  br label %loop

loop:
  %base = phi ptr addrspace(3) [ %next, %loop ], [ getelementptr (i8, ptr addrspace(3) @global_smem, i32 512), %1 ]
  %next = getelementptr inbounds i8, ptr addrspace(3) %base, i32 %at
  %x = load <2 x half>, ptr addrspace(3) %next, align 4, !dbg !2
  br i1 true, label %loop, label %end

end:
  ret void
}
"""  # noqa: E501


def test_addresses_are_followed_through_the_ir():
    assert banks.loop_cycles(KERNEL.replace("TWIST", "0"), "gfx942") == (2, 64)
    assert banks.loop_cycles(KERNEL.replace("TWIST", "4"), "gfx942") == (2, 2)
    paired = """insertelement <2 x i32> poison, i32 %low-bits, i64 1
  %both = mul <2 x i32> %one, <i32 0, i32 4>
  %twist = extractelement <2 x i32> %both, i64 1"""
    paired = KERNEL.replace("%twist = mul i32 %low-bits, TWIST", "%one = " + paired)
    assert banks.loop_cycles(paired, "gfx942") == (2, 2)
    reverse = "tail call i7 @llvm.bitreverse.i7(i7 %low-bits)"  # which permutes the multiples of 4
    reverse = KERNEL.replace("mul i32 %low-bits, TWIST", reverse)
    assert banks.loop_cycles(reverse, "gfx942") == (2, 2)
    opaque = KERNEL.replace("mul i32 %low-bits, TWIST", "call i32 @llvm.ctpop.i32(i32 %low-bits)")
    assert banks.loop_cycles(opaque, "gfx942") is None
