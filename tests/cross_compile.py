"""Compile the kernels for a GPU that is not here, exactly as real launches would.

Triton must not be in its interpreter, so tests run this file as a process of its own:

    python cross_compile.py ARCH CASE...

It prints one JSON line for each kernel that a case launches.
"""

import json
import re
import sys
from contextlib import contextmanager
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from nsa_backend import PagedKVCache, SparseConfig, _checks, _dispatch, paged_attention, write_kv
from nsa_kernels import configs

CASES = {
    "bf16-128-sparse": dict(sparse=SparseConfig()),
    "fp16-128": dict(dtype=torch.float16),
    "bf16-64-window": dict(dim=64, page=16, window=1000),
    "bf16-256-sparse": dict(dim=256, heads=16, page=128, sparse=SparseConfig()),
    "bf16-512": dict(dim=512, heads=16),
    "fp8-128-sparse": dict(fp8=True, sparse=SparseConfig(), softcap=30.0, per_head=True),
}


class Driver:
    def __init__(self, arch):
        amd = arch.startswith("gfx")
        self.target = GPUTarget("hip", arch, 64) if amd else GPUTarget("cuda", int(arch[2:]), 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


@contextmanager
def compiling_for(arch):
    """Launches on meta tensors compile, and land in the list that this yields."""
    compiled, run = [], JITFunction.run

    def compile_only(kernel, *args, grid, warmup, **options):
        compiled.append(run(kernel, *args, grid=grid, warmup=True, **options))

    triton.runtime.driver.set_active(Driver(arch))
    with (
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(configs, "gpu_of", lambda device: configs.KNOWN_GPUS[arch]),
        mock.patch.object(_dispatch, "runs_kernels", lambda device: True),
        mock.patch.object(_checks, "runs_kernels", lambda device: False),
    ):
        yield compiled


def launch(
    arch, dtype=torch.bfloat16, dim=128, heads=32, page=64, fp8=False, per_head=False, **options
):
    """A mixed batch over a cache of more than 2 GiB, where AMD's buffer loads do not apply."""

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    cache_dtype = configs.KNOWN_GPUS[arch].fp8_dtypes[0] if fp8 else dtype
    scales = {"k_scale": 0.5, "v_scale": 0.5} if fp8 else {}
    cache = PagedKVCache.allocate(
        (1 << 22) // page, page, 8, dim, cache_dtype, "meta", options.get("sparse"), **scales
    )
    if per_head:
        options |= {"sinks": empty(heads), "alibi_slopes": empty(heads, dtype=torch.float32)}
    write_kv(cache, empty(512, 8, dim), empty(512, 8, dim), empty(512, dtype=torch.int64))
    batch = (empty(*shape, dtype=torch.int32) for shape in [(4, 2048), (5,), (4,)])
    batch = list(batch)
    paged_attention(empty(4, heads, dim), cache, *batch, max_query_len=1, **options)
    paged_attention(empty(512, heads, dim), cache, *batch, max_query_len=509, **options)


def report(kernel):
    assembly = kernel.asm["amdgcn"]
    return {
        "kernel": kernel.name,
        "code_bytes": len(kernel.asm["hsaco"]),
        "lds": kernel.metadata.shared,
        "registers": int(re.search(r"\.vgpr_count:\s+(\d+)", assembly)[1]),
        "spills": int(re.search(r"\.vgpr_spill_count:\s+(\d+)", assembly)[1]),
        "mfma": assembly.count("v_mfma"),
    }


if __name__ == "__main__":
    arch, *cases = sys.argv[1:]
    for case in cases:
        with compiling_for(arch) as compiled:
            launch(arch, **CASES[case])
        for kernel in dict.fromkeys(compiled):
            print(json.dumps({"case": case, **report(kernel)}), flush=True)
