"""vLLM's backends as baselines, against float64 attention. AITER's kernels are stood in for."""

import sys
from types import SimpleNamespace

import pytest
import torch

from nsa_backend._tools.harness import oracle
from nsa_backend._tools.harness.cases import Case, Problem, decodes
from nsa_vllm._tools import baselines, rocm_baselines

pytestmark = pytest.mark.slow

CASES = {
    "prefill": Case("", ((40, 40), (9, 9))),
    "mixed": Case("", ((1, 150), (20, 90))),
    "window": Case("", ((1, 150), (20, 90)), window=33),
    "decode": Case("", decodes(2, 140), shared=64),
    "verify": Case("", decodes(2, 70, queries=4)),
}


def problem_of(name, dtype, device, **more):
    sizes = {"heads": 4, "kv_heads": 2, "head_dim": 64, "dtype": dtype}
    return Problem(Case(**vars(CASES[name]) | sizes | more), torch.device(device))


def error_of(prepare, problem):
    prepare(problem)(out := problem.new_output())
    return oracle.attention_error(problem, out)


@pytest.mark.skipif(bool(torch.version.hip), reason="ROCM_ATTN itself runs there")
@pytest.mark.parametrize("name", CASES)
def test_the_triton_kernels_of_rocm_attn(kernels, name):
    prepare = rocm_baselines.rocm_attention_triton_kernels()
    before = sys.modules.get("vllm.platforms.rocm")
    assert error_of(prepare, problem_of(name, kernels.dtype, kernels.device)) < oracle.TOLERANCE
    assert sys.modules.get("vllm.platforms.rocm") is before


@pytest.mark.parametrize("name", ["window", "decode"])
def test_triton_attn(kernels, name):
    problem = problem_of(name, kernels.dtype, kernels.device)
    assert error_of(baselines.triton_attention(), problem) < oracle.TOLERANCE


class Aiter:
    """AITER's functions and vLLM's writer of the cache, in PyTorch. It notes what is called."""

    def __init__(self):
        self.called, self.page_size = set(), None

    def write(self, k, v, key_cache, value_cache, slots, *_):
        size = self.page_size = key_cache.shape[1]
        key_cache[slots // size, slots % size], value_cache[slots // size, slots % size] = k, v

    @staticmethod
    def _attend(out, q, starts, keys, values, scale, reach=-1):
        for start, end, k, v in zip(starts[:-1], starts[1:], keys, values, strict=True):
            distance = torch.arange(len(k))[start - end :, None] - torch.arange(len(k))
            seen = (distance >= 0) & ((distance <= reach) | (reach < 0))
            heads_first = (x.float().transpose(0, 1) for x in (q[start:end], k, v))
            out[start:end] = torch.nn.functional.scaled_dot_product_attention(
                *heads_first, seen, scale=scale, enable_gqa=True
            ).transpose(0, 1)

    @staticmethod
    def _gather(cache, table, lengths):
        return [cache[row].flatten(0, 1)[:n] for row, n in zip(table, lengths, strict=True)]

    def flash_attn_varlen_func(self, *, q, k, v, out, cu_seqlens_q, softmax_scale, **_):
        self.called.add("flash_attn_varlen_func")
        keys, values = (x.split(cu_seqlens_q.diff().tolist()) for x in (k, v))
        self._attend(out, q, cu_seqlens_q.tolist(), keys, values, softmax_scale)

    def unified_attention(self, *, q, k, v, out, block_table, seqused_k, **rest):
        self.called.add("unified_attention")
        keys, values = (self._gather(x, block_table, seqused_k) for x in (k, v))
        starts, reach = rest["cu_seqlens_q"].tolist(), rest["window_size"][0]
        self._attend(out, q, starts, keys, values, rest["softmax_scale"], reach)

    def paged_attention_v1(self, out, workspace, q, k, v, scale, table, starts, lengths, *_):
        self.called.add("paged_attention_v1")
        keys, values = (self._gather(x, table, lengths) for x in (k, v))
        self._attend(out, q, range(len(q) + 1), keys, values, scale)


@pytest.fixture
def aiter(monkeypatch):
    fake = Aiter()
    rocm = SimpleNamespace(on_gfx1250=bool, on_gfx11=bool, get_cdna_version=lambda: 3)
    for name in "ROCM_ATTN", "ROCM_AITER_FA":  # imported while vLLM still finds no AITER
        rocm_baselines._backend(name)
    monkeypatch.setitem(sys.modules, "vllm.platforms.rocm", rocm)
    for module in "aiter", "aiter.ops.triton.unified_attention":
        monkeypatch.setitem(sys.modules, module, fake)
    monkeypatch.setattr(torch.ops.aiter, "paged_attention_v1", fake.paged_attention_v1, False)
    monkeypatch.setattr(torch.ops._C_cache_ops, "reshape_and_cache_flash", fake.write, False)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    return fake


@pytest.mark.host
@pytest.mark.parametrize(
    ("load", "name", "kernel", "page_size"),
    [
        (rocm_baselines.aiter_flash_attention, "prefill", "flash_attn_varlen_func", 32),
        (rocm_baselines.aiter_flash_attention, "decode", "paged_attention_v1", 32),
        (rocm_baselines.aiter_flash_attention, "verify", "unified_attention", 32),
        (rocm_baselines.aiter_unified_attention, "window", "unified_attention", 64),
    ],
)
def test_aiters_backends_reach_their_own_kernels(aiter, load, name, kernel, page_size):
    assert error_of(load(), problem_of(name, torch.float16, "cpu")) < oracle.TOLERANCE
    assert (aiter.called, aiter.page_size) == ({kernel}, page_size)
