"""PyTorch's default device, default dtype and autocast change no result."""

import ast
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils._device import _device_constructors

from methods import test_sparse_prefill
from methods.test_sparse import SMALL, check_sparse
from methods.test_trained import NSA, gates_for
from nsa_backend import (
    PagedKVCache,
    convert_cache,
    nsa_forward,
    paged_attention,
    refresh_summaries,
    selection_attention,
    view_cache,
    write_kv,
)
from support import batches, oracle, oracle_trained
from support.batches import Batch

ROOT = Path(__file__).parents[2]


@contextmanager
def defaults(device):
    """Settings that are far from those of any test's tensors."""
    torch.set_default_device(device)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"):
            yield
    finally:
        torch.set_default_device(None)
        torch.set_default_dtype(torch.float32)


@pytest.fixture(params=["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def unusual(request, monkeypatch):
    """Calls a function under those settings, as `Batch` then does with the library."""

    def call(function, *arguments, **options):
        with defaults(request.param):
            return function(*arguments, **options)

    for function in write_kv, paged_attention, view_cache:
        monkeypatch.setattr(
            batches, function.__name__, lambda *a, f=function, **o: call(f, *a, **o)
        )
    return call


def test_exact_attention(path, unusual):
    batch = Batch(path, [(1, 70), (9, 20)], heads=(2, 1), layout="packed", k_scale=0.5)
    batch.check()
    batch.check(window=8, softcap=3.0, sinks=batch.q[0, 0, :2].float())
    oracle.assert_close(batch.run(max_query_len=9), batch.expected())


def test_sparse_decode_on_a_converted_and_refreshed_cache(path, unusual):
    batch = Batch(path, [(1, 850)], heads=(2, 1), layout="NHD", sparse=SMALL, v_scale=2.0)
    copy = unusual(convert_cache, batch.cache, "HND")
    unusual(convert_cache, copy, batch.cache)
    batch.cache.summaries.zero_()
    unusual(refresh_summaries, batch.cache, batch.slots(0)[63::64].contiguous())
    check_sparse(batch)


def test_selection_in_a_prompt(path, unusual):
    config = replace(test_sparse_prefill.SMALL, budget=448)
    test_sparse_prefill.check_prompts(Batch(path, [(140, 850)], heads=(2, 1), sparse=config))


def test_plain_tensors(path, unusual):
    batch = Batch(path, [(2, 70)], heads=(2, 1), sparse=NSA)
    (q, k, v), gates = (batch.q, batch.k[0], batch.v[0]), gates_for(batch)
    out = unusual(nsa_forward, q[None], k[None], v[None], *gates[None].unbind(3), NSA)
    oracle.assert_close(out[0], oracle_trained.nsa(q, k, v, gates, NSA))

    blocks = torch.tensor([[1], [-1]], device=path.device).view(1, 2, 1, 1)
    out, log_sum = unusual(selection_attention, q[None], k[None], v[None], blocks, 32)
    kept = blocks[0] == torch.arange(3, device=path.device)
    expected = oracle_trained.selected(q, k, v, kept, 32)
    oracle.assert_close(out[0], expected[0])
    torch.testing.assert_close(log_sum[0], expected[1].float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("later", [torch.no_grad, torch.enable_grad])
def test_a_cache_that_was_made_in_inference_mode_is_written_outside_it(path, later):
    batch = Batch(path, [(1, 850)], heads=(2, 1), layout="NHD", sparse=SMALL)
    with torch.inference_mode():
        target = convert_cache(batch.cache, "HND")
        target.k.zero_()
    with later():
        batch.cache = convert_cache(batch.cache, target)
        write_kv(target, batch.k[0][:64], batch.v[0][:64], batch.slots(0)[:64])
        check_sparse(batch)


def test_allocate_follows_the_defaults_only_where_it_is_told_nothing():
    with defaults("meta"):
        assert PagedKVCache.allocate(1, 64, 1, 32).device.type == "meta"
        cache = PagedKVCache.allocate(1, 64, 1, 32, device="cpu", sparse=SMALL, k_scale=0.5)
    assert cache.k.is_cpu and cache.summaries.is_cpu and cache._k_scale.item() == 0.5
    assert PagedKVCache.allocate(1, 64, 1, 32, dtype=None).dtype == torch.float32


def test_every_tensor_that_the_library_makes_names_its_device():
    """This covers the lines that the tests above do not reach."""
    factories = {f"torch.{function.__name__}" for function in _device_constructors()}
    folders = [ROOT / "kernels/nsa_kernels", ROOT / "integration/nsa_sglang"]
    files = [*ROOT.glob("nsa_backend/*.py"), *(f for top in folders for f in top.rglob("*.py"))]
    calls = {
        f"{file.name}:{node.lineno}": [keyword.arg for keyword in node.keywords]
        for file in files
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in factories
    }
    assert calls and [place for place, names in calls.items() if "device" not in names] == []
