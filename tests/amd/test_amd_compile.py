"""What the kernels compile to for MI300 and MI350. Nothing here runs on one."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import triton

from nsa_backend import NSAConfig, SparseConfig
from nsa_backend._cli import main
from nsa_backend._methods.dsa import DsaConfig
from nsa_backend._methods.mla import MlaConfig
from nsa_backend._tools.amd import assembly, rules
from nsa_backend._tools.harness import offline
from nsa_backend._tools.harness.cases import Case, Problem
from nsa_backend._tools.harness.config_keys import (
    EVERY_OPTION,
    launch_for,
    name_of,
    options_for,
    shipped_config_keys,
)
from nsa_backend._tools.harness.launches import Pointer, recording
from nsa_backend._tools.harness.layers import ServedLayer, serving_launches
from nsa_backend._tools.harness.ours import Ours
from nsa_kernels.common.gpus import KNOWN_GPUS
from nsa_kernels.common.kernel_config import ConfigKey, KernelConfig, Shape
from nsa_kernels.configs import shipped
from nsa_kernels.variants import VARIANTS
from support.batches import empty_cache

pytestmark = pytest.mark.compiles

each_target = pytest.mark.parametrize("arch", shipped.AMD_TARGETS)

LDS_BYTES = {"gfx942": 64 * 1024, "gfx950": 160 * 1024}
AITER_LOOP = {"gfx942": 700, "gfx950": 498}  # on Triton 3.6, for 128 x 64 with 4 warps
FP8_LOOP = {"gfx942": 600, "gfx950": 400}  # the most that ours may have, for the same tile
PREFILL = ConfigKey("prefill", Shape(128, 128, 2, 2))
META = torch.device("meta")


def in_worker(function, *arguments):
    (result,) = offline.in_workers(partial(function, *arguments[:-1]), arguments[-1:])
    return result


def inspect(*arguments):
    command = [sys.executable, "-m", "nsa_backend", "inspect", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout, done.stderr[-3000:]
    return done


@each_target
@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_every_shipped_config(arch, whole):
    """Outside the sweep, a bf16 cache's variants are compiled for one shape, with no options."""
    only = "" if whole else "h128-bf16"
    done = inspect("--arch", arch, "--json", "--only", only, *([] if whole else ["--options=none"]))
    rows = {row["name"]: row for row in json.loads(done.stdout)["launches"]}
    assert {name: row["faults"] for name, row in rows.items() if row["faults"]} == {}
    assert done.returncode == 0

    launches = shipped_config_keys(KNOWN_GPUS[arch])
    covered = {shipped.table_key(key) for key, _ in launches}
    assert covered == {key for target, key in shipped.amd_table() if target == arch}
    launches = [launch for launch in launches if only in name_of(*launch)]
    expected = {name for name, row in VARIANTS.items() if whole or not row.on_fp8_copy}
    expected -= {name for name in expected if not whole and VARIANTS[name].reads == "latents"}
    assert {key.variant for key, _ in launches} == expected - {"packed_write"}
    for key, dtype in launches:
        row = rows[name_of(key, dtype)]
        assert row["spills"] == 0 and row["lds_bytes"] <= LDS_BYTES[arch], row
        assert row["lds_cycles"] is not None and not row["unwaited_barriers"], row
        assert not row["hostcall"], row
        if key.variant == "sparse_decode":
            check_the_waves_of_the_draw(rows, key, dtype)
        else:
            assert assembly.waves_for(row["registers"]) >= row["config"]["waves"], row
        if whole and dtype != "fp16":
            loaded = rows[name_of(key, dtype, options_for(key, EVERY_OPTION))]
            assert loaded["spills"] == 0 and loaded["lds_bytes"] <= LDS_BYTES[arch], loaded
        if (
            not VARIANTS[key.variant].reads
            or key.shape.width > 256
            or key.variant == "sparse_decode"
        ):
            continue
        if key.rows == 16 or VARIANTS[key.variant].rows == "decode":
            assert row["waves_per_simd"] >= (2 if row["lds_buffers"] else 4), row
        assert row["waves_per_simd"] >= 2, row


def check_the_waves_of_the_draw(rows, key, dtype):
    """It holds the registers of both its loops, so only plain decode in 16 bits is held to 2."""
    if key.shape.width <= 128 and dtype == "bf16":
        for group in 4, 8:
            assert rows[f"{name_of(key, dtype)}-g{group}"]["waves_per_simd"] >= 2


def read_code(gpu, dtype, config, key=PREFILL):
    kernel = offline.compile_launch(launch_for(gpu, key, dtype, config=config))
    return assembly.read(kernel, gpu), kernel.asm["amdgcn"]


@each_target
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_the_prefill_loop_is_no_longer_than_aiters(arch, dtype):
    config = shipped.shipped_config(KNOWN_GPUS[arch], PREFILL)
    code, text = in_worker(read_code, KNOWN_GPUS[arch], dtype, config)
    assert rules.instructions_per_pair(config, code) <= AITER_LOOP[arch] * 4 / (128 * 64)
    assert config.warps == 4
    assert "buffer_load" not in text  # which reaches only 2 GiB


@each_target
def test_the_prefill_loop_over_fp8_stays_short(arch):
    """Converting the tiles in every wave, as Triton would, doubles it."""
    gpu, key = KNOWN_GPUS[arch], PREFILL._replace(shape=PREFILL.shape._replace(cache_bytes=1))
    code, _ = in_worker(read_code, gpu, "fp8", config := shipped.shipped_config(gpu, key), key)
    assert rules.instructions_per_pair(config, code) <= FP8_LOOP[arch] * 4 / (128 * 64)


@each_target
def test_the_loop_over_a_copy_of_fp8_is_no_longer_than_bf16s(arch):
    gpu, dequantized = KNOWN_GPUS[arch], ConfigKey("widened", Shape(128, 128, 2, 1))
    copy, plain = (
        in_worker(read_code, gpu, dtype, None, key)[0]
        for dtype, key in (("fp8", dequantized), ("bf16", PREFILL))
    )
    assert copy.loops[0].instructions <= plain.loops[0].instructions and not copy.spills


def resized(argument, storage_bytes):
    """A launch's argument, with every tensor's storage of that size."""
    if isinstance(argument, Pointer):
        return replace(argument, storage_bytes=storage_bytes)
    if isinstance(argument, tuple):
        items = [resized(item, storage_bytes) for item in argument]
        return argument._make(items) if hasattr(argument, "_make") else tuple(items)
    return argument


def kernels_by_storage(gpu, sparse):
    launches = serving_launches(gpu, ServedLayer(9, 3, (64, 64), summaries=sparse, selects=True))
    profiling, serving = launches[: len(launches) // 2], launches[len(launches) // 2 :]
    tiny, huge = (
        [launch._replace(arguments=resized(launch.arguments, size)) for launch in serving]
        for size in (1 << 10, 1 << 40)
    )
    groups = profiling, serving, tiny, huge
    return [{offline.compile_launch(launch).hash for launch in group} for group in groups]


@pytest.mark.parametrize("arch", ["gfx942", pytest.param("gfx950", marks=pytest.mark.sweep)])
def test_the_size_of_no_storage_changes_the_code(arch):
    """So what vLLM compiles on its small profiling cache is all that it needs on the real one."""
    sparse = SparseConfig(prefill=True)
    profiling, *others = in_worker(kernels_by_storage, KNOWN_GPUS[arch], sparse)
    assert len(profiling) >= 10 and others == [profiling] * 3


def baseline_instructions_per_pair(gpu):
    """TRITON_ATTN's loop. Its default configs serve MI300 and MI350, so vLLM needs no platform."""
    os.environ.update(VLLM_PLUGINS="", CUDA_VISIBLE_DEVICES="")
    from nsa_vllm._tools.baselines import triton_attention

    prepare = triton_attention()
    kernels, run = [], triton.JITFunction.run

    def compile_only(*arguments, warmup, **options):
        kernels.append(run(*arguments, warmup=True, **options))

    offline.target(gpu)
    with mock.patch.object(triton.JITFunction, "run", compile_only):
        problem = Problem(Case("", ((8192, 1 << 20),)), META)
        prepare(problem)(problem.new_output())
    (kernel,) = kernels
    names = kernel.src.fn.arg_names
    rows, keys = (kernel.src.constants[names.index(name),] for name in ("BLOCK_M", "TILE_SIZE"))
    config = KernelConfig(rows, keys, kernel.metadata.num_warps)
    return rules.instructions_per_pair(config, assembly.read(kernel, gpu))


@each_target
def test_the_prefill_loop_is_shorter_than_triton_attns(arch):
    gpu = KNOWN_GPUS[arch]
    config = shipped.shipped_config(gpu, PREFILL)
    ours = rules.instructions_per_pair(config, in_worker(read_code, gpu, "bf16", config)[0])
    baseline = in_worker(baseline_instructions_per_pair, gpu)
    print(f"{ours=:.3f} {baseline=:.3f}")
    assert ours < baseline


MIXED = Case("", ((1, 5000), (300, 900)), far=True)
SPARSE = replace(MIXED, sparse=SparseConfig(exact_below=0))
PROMPTS_TOO = replace(MIXED, sparse=SparseConfig(prefill=True))
PROMPT = replace(MIXED, lengths=((300, 900),))
UNUSUAL = {
    "options": replace(MIXED, window=999, logit_options=True, page_size=16, head_dim=32),
    "odd heads": replace(PROMPTS_TOO, heads=56, head_dim=192, v_head_dim=80, page_size=192),
    "sparse fp8 options": replace(SPARSE, fp8=True, logit_options=True, dtype=torch.float16),
    "float32": replace(MIXED, dtype=torch.float32),
    "wide float32": replace(PROMPTS_TOO, dtype=torch.float32, head_dim=512),
    "packed e5m2": MIXED,
    "small blocks": replace(PROMPT, sparse=NSAConfig(16, 128), head_dim=192, v_head_dim=128),
    "wide float32 NSA": replace(PROMPT, sparse=NSAConfig(), dtype=torch.float32, head_dim=256),
}
LATENTS = Case("", ((1, 5000), (4, 900)), 16, 1, 576, v_head_dim=512, dtype=torch.float32)
EXPANDED = replace(PROMPT, heads=8, head_dim=192, v_head_dim=128, dtype=torch.float32)
MLA_IN_FLOAT32 = {
    "absorbed": replace(LATENTS, sparse=MlaConfig()),
    "narrow": replace(LATENTS, sparse=MlaConfig(), head_dim=320, v_head_dim=256),
    "DSA": replace(LATENTS, sparse=DsaConfig()),
    "expanded": replace(EXPANDED, sparse=MlaConfig(absorbed=False)),
}


def lds_of_each_kernel(gpu, name):
    with recording(gpu) as launches:
        ours = Ours(Problem((UNUSUAL | MLA_IN_FLOAT32)[name], META))
        if name == "packed e5m2":
            cache = empty_cache("packed", 1 << 16, 64, 8, 128, 128, torch.float8_e5m2, META)
            ours.view = cache._view
        ours(ours.problem.new_output())
    kernels = map(offline.compile_launch, launches)
    return [(kernel.name, kernel.metadata.shared) for kernel in kernels]


@pytest.mark.sweep
@each_target
def test_unusual_launches_fit_lds(arch):
    results = offline.in_workers(partial(lds_of_each_kernel, KNOWN_GPUS[arch]), list(UNUSUAL))
    for name, kernels in zip(UNUSUAL, results, strict=True):
        # The third is NSA's last branch, or a sparse prompt's exact end.
        sparse, window = UNUSUAL[name].sparse, UNUSUAL[name].window
        third = isinstance(sparse, NSAConfig) or bool(sparse and sparse.prefill)
        shares = not isinstance(sparse, NSAConfig) and not window
        draws = isinstance(sparse, SparseConfig)
        names = [kernel for kernel, _ in kernels]
        assert names.count("attend_kernel") == 2 + shares + third, name
        assert names.count("sparse_decode_kernel") == draws, name
        assert max(size for _, size in kernels) <= LDS_BYTES[arch], (name, kernels)


@pytest.mark.sweep
@each_target
def test_mla_in_float32_fits_lds(arch):
    measure = partial(lds_of_each_kernel, KNOWN_GPUS[arch])
    for kernels in offline.in_workers(measure, list(MLA_IN_FLOAT32)):
        assert 0 < max(size for _, size in kernels) <= LDS_BYTES[arch], kernels


@pytest.mark.parametrize(
    ("config", "fault"),
    [
        (KernelConfig(256, 128, warps=8), "spills"),
        (KernelConfig(512, 16, warps=16), "LDS over the limit"),
        (KernelConfig(64, 16, warps=8), "narrow loads"),
    ],
    ids=str,
)
def test_a_bad_config_is_a_fault(config, fault):
    gpu = KNOWN_GPUS["gfx942"]
    assert fault in rules.faults(gpu, PREFILL, config, in_worker(read_code, gpu, "fp16", config)[0])


@pytest.mark.parametrize(
    ("correction", "without", "name", "fault"),
    [
        ("return wait_at_barriers(", "return (", "decode-h128-bf16-r16", "a barrier past"),
        ("if not _SCRATCH.search(assembly):", "if True:", "decode-h128-bf16-r16+alibi", "spills"),
        (
            "without_hostcalls(llvm_ir), m",
            "llvm_ir, m",
            "decode-h128-bf16-r16",
            "a hostcall buffer",
        ),
    ],
)
def test_the_compilers_own_code_has_faults(altered_kernels, correction, without, name, fault):
    """If a later Triton ends one of these, its correction can go."""
    altered_kernels("common/amd_assembly.py", correction, without)
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=cache),
    ):
        options = ["--options", "alibi"] if "alibi" in name else []
        arch = "gfx950" if "hostcall" in fault else "gfx942"
        done = inspect("--arch", arch, "--only", name, *options)
    assert done.returncode == 1 and f"FAULT: {name} has {fault}" in done.stdout


@pytest.mark.parametrize("fault", ["a guarded exp", "a loop with no MFMA"])
def test_a_bad_kernel_is_a_fault(altered_kernels, fault):
    if "exp" in fault:
        by_e = "exp(state.row_max - row_max)\n    acc"
        altered_kernels("common/softmax.py", "exp2(state.row_max - row_max)\n    acc", by_e)
    else:
        by_hand = "return tl.sum(q, 1)[:, None] * tl.sum(k.to(tl.float32), 0), 0  #"
        altered_kernels("attention/tile.py", "return tl.dot(q, k,", by_hand)
        altered_kernels("common/softmax.py", "return tl.dot(", "return acc + tl.sum(v, 0)  #")
    done = inspect("--arch", "gfx942", "--only", "decode-h64-fp16-r16")
    assert done.returncode == 1 and f"FAULT: decode-h64-fp16-r16 has {fault}" in done.stdout


@pytest.mark.parametrize(
    ("arch", "lds", "layout"),
    [
        ("gfx942", "rotating", "rotating"),
        ("gfx950", "direct", "padded" if triton.__version__ >= "3.8" else None),
    ],
)
def test_a_config_steers_the_lds_layout(arch, lds, layout):
    """In one process, so that Triton's caches could mix the two up."""
    configs = [KernelConfig(64, 64, stages=2, lds=name) for name in (lds, "swizzled")]
    steered, swizzled = in_worker(read_each, KNOWN_GPUS[arch], configs)
    assert steered != swizzled
    assert layout is None or layout in set(steered.lds_layouts) - set(swizzled.lds_layouts)


def read_each(gpu, configs):
    return [read_code(gpu, "fp16", config)[0] for config in configs]


def test_dump(tmp_path):
    done = inspect("--arch", "gfx950", "--only", "write-h128-fp8", "--dump", tmp_path / "new")
    assert done.returncode == 0 and "compiled, and not run" in done.stdout
    stem = tmp_path / "new" / "gfx950-write-h128-fp8"
    assert stem.with_suffix(".hsaco").read_bytes().startswith(b"\x7fELF")
    assert ".amdhsa_kernel write_kernel" in stem.with_suffix(".s").read_text()
    listing = json.loads(stem.with_suffix(".json").read_text())
    first, second, *_ = listing["arguments"]
    assert first == {"name": first["name"], "type": "ptr<f8E4M3FN>", "offset": 0, "bytes": 8}
    assert first["name"].startswith("keys") and second["type"] == "ptr<f32>"
    assert [item["bytes"] for item in listing["arguments"] if item["name"] == "tokens"] == [4]


def test_a_name_that_matches_nothing_is_an_error(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["inspect", "--arch", "gfx942", "--only", "nothing"])
    assert "no name contains 'nothing'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--options", "window+sink"], "'sink' is not one of the options"),
        (["--kv-cache-dtype", "fp8"], "--kv-cache-dtype needs --model"),
        (["--block-size", "16"], "--block-size needs --model"),
    ],
)
def test_an_argument_that_would_do_nothing_is_an_error(capsys, arguments, words):
    with pytest.raises(SystemExit, match="2"):
        main(["inspect", "--arch", "gfx942", *arguments])
    assert words in capsys.readouterr().err
