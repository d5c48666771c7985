"""The emulator's trickier instructions, against PyTorch, Triton's compiler and worked examples."""

import numpy as np
import pytest
import torch

from nsa_kernels.common.gpus import gpu_of
from nsa_kernels.common.kernel_config import KeyedConfig
from nsa_kernels.common.launch import launch
from support.emulator import dispatch
from support.emulator.device import TARGETS, emulating
from support.emulator.errors import Fault, Unsupported
from support.emulator.parsing import Program, parse_instruction
from support.emulator.state import SCC, Waves
from support.emulator.storage import POISON, GlobalMemory
from support.emulator_kernels import counting_kernel, product_kernel

LANE = np.arange(64)
FP8_DTYPES = {
    ("gfx942", "fp8"): torch.float8_e4m3fnuz,
    ("gfx942", "bf8"): torch.float8_e5m2fnuz,
    ("gfx950", "fp8"): torch.float8_e4m3fn,
    ("gfx950", "bf8"): torch.float8_e5m2,
}


def execute(code, *inputs, arch="gfx950"):
    """Run some lines with `inputs` in v0, v1 and so on, in as many waves as those fill."""
    count = max([1, *(np.size(values) // 64 for values in inputs)])
    descriptor = {"next_free_vgpr": 8, "private_segment_fixed_size": 8, "fp16_overflow": 0}
    program = Program("test", arch, descriptor, [], [], {})
    waves = Waves.fresh(program, GlobalMemory(), count, waves_each=1, lds_bytes=512)
    for register, values in zip(waves.vgprs, map(np.asarray, inputs), strict=False):
        register.flat = values.astype("f4").view("u4") if values.dtype.kind == "f" else values
    with np.errstate(all="ignore"):
        dispatch.run_block(waves, [parse_instruction(line.strip()) for line in code.split(";")])
    return waves


def vgpr(waves, number, dtype="u4"):
    return waves.vgprs[number].ravel().view(dtype)


def every_half():
    """Each float16, which takes in every tie between fp8 numbers, and its two neighbours."""
    halves = np.arange(1 << 16).astype("u2").view("f2").astype("f4")
    with np.errstate(invalid="ignore"):
        return np.concatenate([halves, *(np.nextafter(halves, to) for to in (-np.inf, np.inf))])


@pytest.mark.parametrize(("arch", "kind"), FP8_DTYPES)
def test_every_fp8_number_widens_as_in_pytorch(arch, kind):
    codes = np.arange(256)
    expected = torch.arange(256).byte().view(FP8_DTYPES[arch, kind]).float().numpy()
    code = f"v_cvt_pk_f32_{kind}_sdwa v[2:3], v0 src0_sel:WORD_1"
    waves = execute(code, codes << 16 | codes[::-1] << 24, arch=arch)
    np.testing.assert_array_equal(vgpr(waves, 2, "f4"), expected)
    np.testing.assert_array_equal(vgpr(waves, 3, "f4"), expected[::-1])


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize(("arch", "kind"), FP8_DTYPES)
def test_fp8_rounds_as_in_pytorch(arch, kind, saturate):
    dtype, values = FP8_DTYPES[arch, kind], torch.from_numpy(every_half())
    code = f"s_setreg_imm32_b32 hwreg(HW_REG_MODE, 23, 1), {saturate};"
    code += f"v_cvt_pk_{kind}_f32 v1, 0, v0 op_sel:[0,0,1]"
    words = vgpr(execute(code, values.numpy(), 0x1234, arch=arch), 1)
    assert (words & 0xFFFFFF == 0x1234).all()
    found = torch.from_numpy((words >> 24).astype("u1")).view(dtype).float()

    largest = torch.finfo(dtype).max
    in_range = values.abs() <= largest
    assert torch.equal(found[in_range], values[in_range].to(dtype).float())
    too_large = values.isfinite() & (values.abs() > 1.1 * largest)
    if saturate:
        assert torch.equal(found[too_large], values[too_large].sign() * largest)
    else:
        assert not found[too_large].isfinite().any()
    assert found[values.isnan()].isnan().all()


def test_bf16_rounds_as_in_pytorch():
    values = every_half()
    found = vgpr(execute("v_cvt_pk_bf16_f32 v1, 0, v0", values), 1, "f4")
    np.testing.assert_array_equal(found, torch.from_numpy(values).bfloat16().float().numpy())


@pytest.mark.parametrize("size", [16, 32])
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float32, torch.int8], ids=str
)
@pytest.mark.parametrize("arch", TARGETS)
@pytest.mark.compiles
def test_mfma_lays_matrices_out_as_the_compiler_expects(arch, dtype, size):
    """Small integers make the product exact, so one element out of place shows."""
    a, b = torch.randint(-9, 10, (2, 64, 64), generator=torch.Generator().manual_seed(0))
    out = torch.zeros(64, 64, dtype=torch.int32 if dtype == torch.int8 else torch.float32)
    config = KeyedConfig(mfma=size)
    with emulating(arch) as runs:
        config.key, config.launch = None, gpu_of(torch.device("cpu")).launch
        launch(product_kernel, (1,), config, a.to(dtype), b.to(dtype), out, 64)
    assert any(f"_{size}x{size}x" in opcode for opcode in runs[0].executed)
    assert torch.equal(out.long(), a @ b)


@pytest.mark.parametrize("warps", [1, 4])
@pytest.mark.parametrize("arch", TARGETS)
def test_a_histogram_and_its_prefix_sum_are_pytorchs(arch, warps):
    """Several waves add their counts up in LDS."""
    values = torch.randint(64, (512,), generator=torch.Generator().manual_seed(0)).int()
    counts, at_least = torch.zeros(2, 64, dtype=torch.int32)
    config = KeyedConfig(warps=warps)
    with emulating(arch) as runs:
        config.key, config.launch = None, gpu_of(torch.device("cpu")).launch
        launch(counting_kernel, (1,), config, values, counts, at_least, 512, 64)
    assert runs[0].executed["ds_add_u32"] == warps
    expected = torch.bincount(values, minlength=64)
    assert torch.equal(counts, expected)
    assert torch.equal(at_least, expected.flip(0).cumsum(0).flip(0))


def test_the_active_lanes_that_name_one_word_of_lds_all_add_to_it():
    code = "ds_write_b32 v0, v1 offset:8; s_mov_b32 exec_hi, 0; ds_add_u32 v0, v2 offset:8;"
    waves = execute(code + "ds_read_b32 v3, v0 offset:8", 4 * (LANE % 2), 0xFFFFFFFF, LANE)
    assert vgpr(waves, 3)[:2].tolist() == [sum(range(0, 32, 2)) - 1, sum(range(1, 32, 2)) - 1]


@pytest.mark.parametrize(
    ("control", "first_lanes"),
    [
        ("quad_perm:[1,0,3,2]", [1, 0, 3, 2, 5, 4, 7, 6]),
        ("row_half_mirror", [7, 6, 5, 4, 3, 2, 1, 0, 15]),
        ("row_ror:4", [12, 13, 14, 15, *range(12), 28]),
        ("row_shr:2", [99, 99, *range(14), 99, 99, 16]),
        ("row_shr:2 bound_ctrl:1", [0, 0, *range(14), 0, 0, 16]),
        ("row_shl:15", [15, *[99] * 15, 31]),
        ("row_bcast:15 row_mask:0xa", [99] * 16 + [15] * 16 + [99] * 16 + [47] * 16),
        ("row_bcast:31 bound_ctrl:1", [POISON] * 32 + [31] * 32),
        ("row_mirror bank_mask:0x2", [99, 99, 99, 99, 11, 10, 9, 8, 99]),
    ],
)
def test_dpp_reads_another_lane(control, first_lanes):
    waves = execute(f"v_mov_b32_dpp v1, v0 row_mask:0xf bank_mask:0xf {control}", LANE, 99)
    assert vgpr(waves, 1)[: len(first_lanes)].tolist() == first_lanes


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("v_perm_b32 v2, v0, v1, 0x0c0d0700", 0x00FF8844),
        ("v_perm_b32 v2, v0, v1, 0x0b0a0908", 0xFFFF0000),
        ("v_bitop3_b32 v2, 0xf0, 0xcc, 0xaa bitop3:0x36", 0x36),
        ("v_bitop3_b16 v2, 0xf0, 0xcc, 0xaa bitop3:0xec", 0x555500EC),
        ("v_alignbit_b32 v2, v0, v1, 8", 0xBB112233),
        ("v_bfe_i32 v2, v0, 8, 8", 0xFFFFFFAA),
        ("v_mul_hi_i32_i24 v2, 0x800000, 0x7f400000", 0xFFFFE000),  # -2**23 * 2**22
        ("v_bfrev_b32 v2, 6", 0x60000000),
        ("v_sub_u32_e64 v2, v1, v0 clamp", 0),
        ("v_pk_add_u16 v2, v0, v1 op_sel:[1,0] op_sel_hi:[0,0]", 0xDDFFBBDD),
        ("v_or_b32_sdwa v2, v0, 0 dst_sel:BYTE_1 dst_unused:UNUSED_PAD src0_sel:BYTE_2", 0x9900),
        ("v_mov_b32_sdwa v2, v1 dst_sel:WORD_1 dst_unused:UNUSED_PRESERVE", 0x33445555),
        ("v_mov_b32_sdwa v2, sext(v0) src0_sel:WORD_1", 0xFFFF8899),
        ("v_fma_mixhi_f16 v2, 2.0, -4.0, 1.0 op_sel_hi:[0,1,0]", 0xC7005555),
        ("v_cvt_i32_f32 v2, 0x7f000000", 0x7FFFFFFF),
        ("v_exp_f32 v2, 0xc3020000", 0),  # 2 ** -130 is a denormal
    ],
)
def test_worked_examples(line, expected):
    assert vgpr(execute(line, 0x8899AABB, 0x11223344, 0x55555555), 2)[0] == expected


@pytest.mark.parametrize(
    ("code", "expected", "scc"),
    [
        ("s_add_u32 s0, -1, 2", 1, 1),
        ("s_add_i32 s0, -1, 2", 1, 0),
        ("s_add_i32 s0, 0x7fffffff, 1", 0x80000000, 1),
        ("s_sub_u32 s0, 0, 1; s_subb_u32 s0, 5, 1", 3, 0),
        ("s_bfe_i32 s0, 0xa0, 0x40004", 0xFFFFFFFA, 1),
        ("s_movk_i32 s0, 0xff80; s_cmpk_lt_i32 s0, 0xff81", 0xFFFFFF80, 1),
        ("s_mov_b64 exec, 6; s_andn2_saveexec_b64 s[0:1], 2", 6, 0),
    ],
)
def test_scalar_results_and_scc(code, expected, scc):
    waves = execute(code)
    assert (waves.sgprs[0].item(), waves.read(SCC).item()) == (expected, scc)


def test_rows_of_lanes_swap():
    waves = execute("v_permlane16_swap_b32 v0, v1", LANE, 100 + LANE)
    assert vgpr(waves, 0)[::16].tolist() == [0, 100, 32, 132]
    assert vgpr(waves, 1)[::16].tolist() == [16, 116, 48, 148]


def test_inactive_lanes_keep_their_registers_and_compare_as_false():
    code = "s_mov_b64 exec, 5; v_add_u32 v0, 7, v0; v_cmp_ge_u32 s[0:1], v0, 0"
    waves = execute(code, LANE)
    assert vgpr(waves, 0)[:4].tolist() == [7, 1, 9, 3]
    assert waves.sgprs[:2].ravel().tolist() == [5, 0]


def test_a_spill_comes_back():
    code = "scratch_store_dword off, v0, off offset:4; scratch_load_dwordx2 v[2:3], off, off"
    waves = execute(code, LANE)
    assert (vgpr(waves, 2) == POISON).all() and (vgpr(waves, 3) == LANE).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_unwritten_registers_and_lds_hold_nan(dtype):
    waves = execute("ds_read_b32 v1, v0; v_mov_b32 v2, s9; v_mov_b32 v3, v7", 4 * LANE, 0, 0, 0)
    assert torch.from_numpy(waves.vgprs[1:4].view("i4")).view(dtype).isnan().all()


@pytest.mark.parametrize(
    ("line", "error", "message"),
    [
        ("ds_read_b64 v[2:3], v0 offset:256", Fault, "8 bytes at offset 508 are outside LDS"),
        ("ds_add_u32 v0, v1 offset:260", Fault, "4 bytes at offset 512 are outside LDS"),
        ("ds_add_u32 v0, v1 offset:2", Fault, "not aligned"),
        ("global_load_dword v2, v[4:5], off", Fault, "in none of the launch's tensors"),
        ("scratch_load_dword v2, off, off offset:8", Fault, "outside scratch memory"),
        ("s_setreg_imm32_b32 hwreg(HW_REG_MODE, 0, 2), 1", Unsupported, "hardware register"),
        ("v_mov_b32 v2, ttmp0", Unsupported, "unknown operand ttmp0"),
        ("v_mul_lo_u32 v2, v0, v0 clamp", Unsupported, "unknown modifier clamp"),
    ],
)
def test_refusals(line, error, message):
    with pytest.raises(error, match=message):
        execute(line, 4 * LANE)
