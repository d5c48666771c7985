"""`write_kv` and `paged_attention` under `torch.compile`, as custom ops."""

import copy
import shutil
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.library import opcheck

from conftest import GPU_PATHS, TORCH
from nsa_backend import (
    NSAConfig,
    SparseConfig,
    merge_attention,
    paged_attention,
    view_cache,
    write_kv,
)
from nsa_backend._api import op_arguments, paged
from support import oracle
from support.batches import Batch

pytestmark = pytest.mark.compiles

SPARSE = SparseConfig(256, local=2, exact_below=0)
CASES = {
    "exact": {"layout": "LBNHC"},
    "packed-fp8": {"layout": "packed", "cache_dtype": torch.float8_e5m2, "k_scale": 0.5},
    "sparse": {"sparse": SPARSE},
    "sparse-summaries-apart": {"sparse": SparseConfig(budget_share=0.1), "layout": "NHD"},
    "nsa": {"sparse": NSAConfig(16, 4, 32)},
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture(
    params=[TORCH, pytest.param(GPU_PATHS[0], marks=pytest.mark.gpu)], ids=lambda path: path.name
)
def where(request):
    return request.param


def step(batch, cache, k, v, slots, gates, count):
    """Complete a block, so that the write also makes a summary, and attend."""
    write_kv(cache, k * 2, v, slots)
    arguments = batch.q, cache, batch.table, batch.starts, batch.seq_lens, 3
    lse = gates is None
    return paged_attention(
        *arguments, 0.1, sparse=batch.sparse, gates=gates, sparse_count=count, return_lse=lse
    )


def inputs_of(batch):
    gates = batch.q[..., :3].sigmoid() if isinstance(batch.sparse, NSAConfig) else None
    count = torch.zeros(1, dtype=torch.int64, device=batch.q.device)
    return batch.k[0][-70:], batch.v[0][:70], batch.slots(0)[-70:], gates, count


@pytest.mark.parametrize("case", CASES)
def test_a_compiled_step_equals_an_eager_one(where, case):
    batch = Batch(where, [(1, 640), (3, 90)], **CASES[case])
    twin, theirs, ours = copy.deepcopy(batch.cache), inputs_of(batch), inputs_of(batch)
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    found, expected = compiled(batch, twin, *ours), step(batch, batch.cache, *theirs)
    torch.testing.assert_close((found, ours[-1]), (expected, theirs[-1]), atol=0, rtol=0)
    for name, part in batch.cache._parts.items():
        assert torch.equal(*(x.contiguous().view(torch.int8) for x in (part, twin._parts[name])))


@pytest.mark.parametrize("case", CASES)
def test_the_ops_pass_opcheck(where, case):
    batch = Batch(where, [(1, 640), (3, 90)], **CASES[case])
    ops = mock.Mock(**{"paged_attention.return_value": None})
    with (
        mock.patch.object(torch.compiler, "is_dynamo_compiling", return_value=True),
        mock.patch.object(paged, "_OPS", ops),
    ):
        step(batch, batch.cache, *inputs_of(batch))
    assert [call[0] for call in ops.mock_calls] == ["write_kv", "paged_attention"]
    for name, arguments, _ in ops.mock_calls:
        if name == "paged_attention":
            arguments[-2].zero_()  # opcheck cannot see a change to an output that holds NaN
        opcheck(getattr(torch.ops.nsa_rocm, name).default, arguments)


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler on the CPU")
def test_inductor_writes_the_layers_of_one_pool_in_place(where):
    pool = torch.zeros(2, 4, 16, 2, 128, dtype=where.dtype, device=where.device)
    layers = [view_cache("LBNHC", pool, layer=layer) for layer in range(2)]
    table = torch.arange(4, dtype=torch.int32, device=where.device)[None]

    @torch.compile(fullgraph=True, dynamic=True)
    def both(q, k, v, slots, starts):
        results = []
        for cache, half in zip(layers, (0, 1), strict=True):
            write_kv(cache, k[half], v[half], slots)
            arguments = q, cache, table, starts, starts[1:], len(q)
            results += paged_attention(*arguments, causal=False, return_lse=True)
        return merge_attention(*results)[0]

    for tokens in 20, 33:
        q = torch.randn(tokens, 4, 64).to(pool)
        k, v = torch.randn(2, 2, tokens, 2, 64).to(pool)
        slots, starts = torch.arange(tokens, device=q.device), table.new_tensor([0, tokens])
        with mock.patch.object(paged, "store", wraps=paged.store) as store:
            out = both(q, k, v, slots, starts)
        written = [call.args[0].k.data_ptr() for call in store.call_args_list]
        assert written == [cache.k.data_ptr() for cache in layers]
        seen = torch.ones(tokens, 2 * tokens, dtype=torch.bool, device=q.device)
        oracle.assert_close(out, oracle.attention(q, k.flatten(0, 1), v.flatten(0, 1), seen=seen))


def test_a_compiled_call_keeps_its_checks_and_follows_its_config():
    batch = Batch(TORCH, [(1, 640)], sparse=SPARSE)
    arguments = batch.q, batch.cache, batch.table, batch.starts, batch.seq_lens, 1
    compiled = torch.compile(paged_attention, fullgraph=True, backend="aot_eager")
    for sparse in SPARSE, replace(SPARSE, budget=320), replace(SPARSE, budget=384), None:
        assert torch.equal(compiled(*arguments, sparse=sparse), batch.run(sparse=sparse))
    batch.table[0, 0] = 99
    with pytest.raises(ValueError, match="block_table names page 99"):
        compiled(*arguments)


def attend_with(batch, options):
    arguments = batch.q, batch.cache, batch.table, batch.starts, batch.seq_lens
    return paged_attention(*arguments, **{"max_query_len": 3} | options)


@pytest.mark.parametrize(
    "options",
    [
        {"causal": None},
        {"causal": 0},
        {"return_lse": 1},
        {"window": True},
        {"window": 8.0},
        {"window": 2**63},
        {"max_query_len": True},
        {"scale": True},
        {"scale": "0.1"},
        {"softcap": 0.0},
        {"sinks": 0.5},
        {"sparse": "decode"},
    ],
    ids=str,
)
def test_a_compiled_call_refuses_what_an_eager_one_does(options):
    batch = Batch(TORCH, [(3, 90)])
    with pytest.raises((TypeError, ValueError)) as eager:
        attend_with(batch, options)
    compiled = torch.compile(attend_with, backend="aot_eager", fullgraph=True)
    with pytest.raises(eager.type) as raised:
        compiled(batch, options)
    assert str(raised.value) == str(eager.value)
    oracle.assert_close(compiled(batch, {}), batch.expected())


@pytest.mark.parametrize("kind", [np.float64, np.float32, np.int64, torch.tensor, int, float])
def test_a_compiled_call_takes_the_numbers_that_an_eager_one_does(kind):
    batch = Batch(TORCH, [(3, 90)])
    compiled = torch.compile(attend_with, backend="aot_eager", fullgraph=True)
    for scale, softcap in (1, 3), (2, 5):
        found = compiled(batch, {"scale": kind(scale), "softcap": kind(softcap)})
        oracle.assert_close(found, batch.expected(scale=scale, softcap=softcap))


@pytest.mark.parametrize(
    "config",
    [
        None,
        SparseConfig(),
        SparseConfig(2048),
        SparseConfig(local=4000, prefill=True, budget_share=0.1),
        SparseConfig(512, 0, 7, 9, True, 1024),
        NSAConfig(16, 5, 0, True),
    ],
)
def test_a_config_comes_through_an_op_whole(config):
    packed = [float(number) for number in op_arguments.pack_config(config)]
    assert op_arguments.unpack_config(packed) == config
