"""Kinds of fault that other attention backends have shipped, each on a small input."""

import itertools
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton

import nsa_kernels
from attention.test_features import fp8_dtype
from conftest import TORCH
from methods.test_sparse import SMALL, check_sparse
from methods.test_trained import expected_output, gates_for
from nsa_backend import NSAConfig, PagedKVCache, SparseConfig, paged_attention, write_kv
from nsa_backend._core.batch import BatchMetadata
from nsa_backend._core.layer_spec import LayerSpec
from nsa_backend._core.method import method_of
from nsa_backend._methods import paths
from nsa_backend._methods.infllm import InfLLMConfig
from nsa_backend._serving.layer import Layer, PlanCache, warm_up_steps
from nsa_backend._triton.stages import cascade, dequantize
from nsa_kernels.common.gpus import gpu_of
from nsa_kernels.common.score_mod import ScoreMod
from nsa_kernels.scheduling import schedule
from support import oracle
from support.batches import Batch, poisoned

MODES = [None, SparseConfig(), SparseConfig(prefill=True), NSAConfig(), InfLLMConfig()]
each_mode = pytest.mark.parametrize(
    "sparse", MODES, ids=["exact", "sparse", "all", "nsa", "infllm"]
)


def ints(path, *values):
    return torch.tensor(values, dtype=torch.int32, device=path.device)


def one_request(path, q, cache, length, **options):
    table = ints(path, list(range(cache.pages)))
    return paged_attention(q, cache, table, ints(path, 0, len(q)), ints(path, length), **options)


def filled(path, *values):
    """One row of a single head for each value."""
    column = torch.tensor(values, dtype=path.dtype, device=path.device)
    return column[:, None, None].expand(-1, 1, 32)


@pytest.mark.parametrize("far_axis", ["page", "head"])
def test_offsets_past_32_bits(path, far_axis):
    """On a CPU the pool is never touched but for these pages, so it takes no memory."""
    batch = Batch(path, [(1, 450), (20, 30)], dim=32, sparse=SMALL)
    expected, near = batch.run(), 64 * 128
    strides = (2**31 // 7 // 64 * 64, near) if far_axis == "page" else (near, 2**31 + 64)
    shape = (batch.cache.pages, 2, 64, 64 + 20 // path.dtype.itemsize)
    size = (shape[0] - 1) * strides[0] + strides[1] + near
    assert size > 2**31
    pool = torch.empty(size, dtype=path.dtype, device=path.device)
    pool = pool.as_strided(shape, (*strides, shape[3], 1))
    batch.cache = PagedKVCache._over_pool(pool, 32, 32, sparse=SMALL)
    batch.write()
    page, offset = divmod(int(batch.slots(0)[449]), 64)
    assert torch.equal(batch.cache.k[page, offset], batch.k[0][449])
    assert torch.equal(batch.run(), expected)


def test_strided_inputs_are_read_in_place(path):
    batch = Batch(path, [(1, 100), (30, 40)], layout="LBNHC")
    expected = batch.run()
    fused = poisoned((140, 8, 64), path.dtype, path.device)
    fused[:31, :4], fused[:, 4:6], fused[:, 6:] = batch.q, torch.cat(batch.k), torch.cat(batch.v)
    pool = poisoned((*batch.cache.k.shape, 2), path.dtype, path.device)
    batch.q, batch.cache = fused[:31, :4], PagedKVCache(pool[..., 0], pool[..., 1])
    write_kv(batch.cache, fused[:, 4:6], fused[:, 6:], torch.cat([batch.slots(0), batch.slots(1)]))
    assert int((~pool.isnan()).sum()) == 140 * 2 * 2 * 64
    oracle.assert_close(batch.run(), batch.expected())
    torch.testing.assert_close(batch.run(), expected)


@pytest.mark.parametrize("page", [1, 48, 544])
def test_page_size_not_a_power_of_two(path, page):
    Batch(path, [(1, 1200), (50, 600)], heads=(2, 1), page=page).check()


@pytest.mark.parametrize(("group", "dim"), [(1, 32), (5, 80), (7, 96), (48, 32)])
def test_odd_shapes(path, group, dim):
    Batch(path, [(1, 200), (19, 70), (2, 9)], heads=(2 * group, 2), dim=dim).check()


def test_a_write_changes_no_byte_outside_its_page(path):
    cache = PagedKVCache.allocate(3, 64, 2, 80, path.dtype, path.device, SMALL)
    raw = torch.empty(0, dtype=torch.int8, device=path.device).set_(cache.k.untyped_storage())
    raw.fill_(85)
    new = torch.randn(64, 2, 80, device=path.device).to(path.dtype)
    write_kv(cache, new, new, torch.arange(64, 128, device=path.device))
    assert (raw.view(3, -1) != 85).any(1).tolist() == [False, True, False]


def test_unwritten_slots_are_never_read(path):
    batch = Batch(path, [(1, 1)], heads=(2, 2))
    assert torch.equal(batch.run(), batch.v[0])


def test_fully_masked_tiles_make_no_nan(path):
    Batch(path, [(64, 128)], heads=(1, 1)).check(window=4)


@pytest.mark.parametrize("starts", [(0, 1, 2, 3, 3), (0, 1, 2, 3, 4)], ids=["no-query", "query"])
@pytest.mark.parametrize("sparse", [None, SMALL], ids=["exact", "sparse"])
@pytest.mark.slow_in_interpreter
def test_graph_padding(path, starts, sparse):
    batch = Batch(path, [(1, 500), (1, 70), (1, 9)], sparse=sparse)
    expected = batch.run()
    before = batch.cache.k.clone()
    junk = torch.ones(1, 2, 64, dtype=path.dtype, device=path.device)
    write_kv(batch.cache, junk, junk, ints(path, -1))
    torch.testing.assert_close(batch.cache.k, before, rtol=0, atol=0, equal_nan=True)

    batch.q = torch.cat([batch.q, batch.q[:1] * torch.nan])
    batch.table = torch.cat([batch.table, batch.table[:1] * 0 - 1])
    batch.starts, batch.seq_lens = ints(path, *starts), ints(path, 500, 70, 9, 0)
    out = batch.run(max_query_len=1)
    assert torch.equal(out[:3], expected) and not out[3].any()


def test_a_window_of_one_is_the_querys_own_value(path):
    batch = Batch(path, [(1, 100), (70, 130)], heads=(2, 2))
    assert torch.equal(batch.run(window=1), torch.cat([batch.v[0][-1:], batch.v[1][-70:]]))


def test_layers_of_one_step_keep_their_own_settings(path):
    batch = Batch(path, [(1, 300), (30, 200)])
    shared = PlanCache(BatchMetadata(batch.table, batch.starts, batch.seq_lens, 30))
    for window, scale in (8, 0.1), (None, 0.1), (8, 0.2):
        out = torch.empty_like(batch.q)
        Layer(ScoreMod(scale, None, None, None), batch.q.device, window=window).attend(
            out, batch.q, batch.cache, shared
        )
        oracle.assert_close(out, batch.expected(window=window, scale=scale))
    assert len(shared._plans) == 2


@pytest.mark.parametrize(
    ("dtype", "value"), [(torch.float8_e4m3fnuz, 1.0), (torch.float8_e4m3fn, 2.0)]
)
def test_fp8_flavour(path, dtype, value):
    stored = torch.full((1, 16, 1, 32), 0x40, dtype=torch.uint8, device=path.device).view(dtype)
    arguments = path, filled(path, 1), PagedKVCache(stored, stored), 1
    if path.name == "torch" or dtype == fp8_dtype(path, "e4m3"):
        assert (one_request(*arguments) == value).all()
    else:
        with pytest.raises(ValueError, match=f"does not compute in {dtype}"):
            one_request(*arguments)


@pytest.mark.parametrize("queries", [1, 40])
def test_fp8_scales(path, queries):
    stored = torch.full((1, 64, 1, 32), 2.0, device=path.device).to(fp8_dtype(path, "e4m3"))
    cache = PagedKVCache(stored, stored, v_scale=0.5)
    out = one_request(path, filled(path, *[0] * queries), cache, 40)
    torch.testing.assert_close(out, torch.ones_like(out))


@pytest.mark.parametrize("flavour", ["e4m3", "e5m2"])
def test_fp8_writes_saturate(path, flavour):
    dtype = fp8_dtype(path, flavour)
    cache = PagedKVCache.allocate(1, 16, 1, 32, dtype, path.device)
    large = 1000 if flavour == "e4m3" else 65000
    new = filled(path, large, -large, torch.inf)
    write_kv(cache, new, new, ints(path, 0, 1, 2))
    limit = torch.finfo(dtype).max
    assert cache.v[0, :3, 0, 0].float().tolist() == [limit, -limit, limit]


@each_mode
def test_nothing_compiles_after_warm_up(gpu, sparse, monkeypatch):
    pool = Batch(gpu, [(1, 33000)], heads=(6, 2), dim=96, sparse=sparse)
    layer = Layer(ScoreMod(0.1, None, None, None), "cuda", method_of(sparse))

    def step(requests, queries, length):
        q = pool.q.repeat(requests * queries, 1, 1)
        new = q[:, :2].contiguous()
        write_kv(pool.cache, new, new, pool.slots(0)[: len(q)])
        starts = torch.arange(requests + 1, device="cuda").int() * queries
        lengths = ints(gpu, *[length] * requests)
        batch = BatchMetadata(
            pool.table.repeat(requests, 1), starts, lengths, queries, max_decode_len=1
        )
        batch = batch._replace(max_seq_len=length)
        inputs = dict.fromkeys(layer.method.inputs, q[..., :3])
        layer.attend(torch.empty_like(q), q, pool.cache, PlanCache(batch), **inputs)

    step(2, 1, 5)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"])
    )
    for requests in 1, 3, 16, 17:
        for length in 1, 17, 32769:
            for queries in {min(length, longest) for longest in (1, 8, 16, 100, 128, 129, 300)}:
                step(requests, queries, length)
    assert not compiled
    Layer(ScoreMod(0.1, None, None, None), "cuda", window=5 + MODES.index(sparse)).attend(
        torch.empty_like(pool.q),
        pool.q,
        pool.cache,
        PlanCache(BatchMetadata(pool.table, pool.starts, pool.seq_lens, 1)),
    )
    assert compiled, "the hook must see a new variant"


@each_mode
@pytest.mark.parametrize("group", [1, 4, 16])
@pytest.mark.parametrize("cache_bytes", [1, 2])
def test_warm_up_plans_every_kind_of_step(sparse, group, cache_bytes, monkeypatch):
    """What a step compiles follows from its stages' cuts, so this needs no GPU."""
    seen, spec = [], LayerSpec(group, 1, (64, 64), 2, cache_bytes)

    def record(routing, jobs, config):
        seen.append((routing.selects_from, routing.prompts_from, *(params for params, *_ in jobs)))
        return [None] * len(jobs)

    def kinds(steps):
        seen.clear()
        for requests, longest, bound in steps:
            zeros = torch.zeros(requests, 512, dtype=torch.int32)
            step = BatchMetadata(zeros, zeros[0], zeros[:, 0], longest, max_decode_len=1)
            method_of(sparse).plan(step._replace(max_seq_len=bound), spec, tokens=64)
        return set(seen)

    monkeypatch.setattr(paths, "runs_kernels", lambda device: True)
    monkeypatch.setattr(schedule, "plan", record)
    monkeypatch.setattr(dequantize, "place", mock.Mock())
    monkeypatch.setattr(cascade, "find_prefixes", mock.Mock())
    longest = [*range(1, 140), 511, 512, 2047, 2048]
    bounds = [1, *(4**power for power in range(3, 8)), 1 << 24]
    warm_up = warm_up_steps(gpu_of(torch.device("cpu")), spec, method_of(sparse))
    assert kinds(warm_up) == kinds(itertools.product((1, 2, 9), longest, bounds))


@each_mode
def test_a_graph_captured_short_replays_long(gpu, sparse):
    batch = Batch(gpu, [(1, 50000), (1, 300), (1, 9000)], sparse=sparse)
    lengths, out = batch.seq_lens.clone(), torch.empty_like(batch.q)
    layer = Layer(ScoreMod(64**-0.5, None, None, None), "cuda", method_of(sparse))
    shared = PlanCache(
        BatchMetadata(batch.table, batch.starts, batch.seq_lens, 1, max_decode_len=1)
    )
    gates = gates_for(batch)
    inputs = dict.fromkeys(layer.method.inputs, gates)
    batch.seq_lens.fill_(1)
    layer.attend(out, batch.q, batch.cache, shared, **inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        layer.attend(out, batch.q, batch.cache, shared, **inputs)
    batch.seq_lens.copy_(lengths)
    graph.replay()
    if isinstance(sparse, SparseConfig):
        check_sparse(batch)
        oracle.assert_close(out, batch.run().double())
    else:
        oracle.assert_close(out, expected_output(batch, gates) if sparse else batch.expected())


@pytest.mark.parametrize("option", [{"batch_invariant": True}, {"causal": False}], ids=str)
def test_a_layer_that_selects_refuses_what_only_exact_attention_can_do(option):
    batch = Batch(TORCH, [(1, 500)], sparse=SMALL)
    layer = Layer(ScoreMod(64**-0.5, None, None, None), "cpu", method_of(SMALL))
    shared = PlanCache(BatchMetadata(batch.table, batch.starts, batch.seq_lens, 1, **option))
    with pytest.raises(ValueError, match="cannot select blocks"):
        layer.attend(torch.empty_like(batch.q), batch.q, batch.cache, shared)


def test_a_verify_step_is_causal(path):
    cache = PagedKVCache.allocate(1, 16, 1, 32, path.dtype, path.device)
    write_kv(cache, filled(path, 1, 1, 1), filled(path, 0, 2, 4), ints(path, 0, 1, 2))
    out = one_request(path, filled(path, 0, 0, 0), cache, 3)
    torch.testing.assert_close(out, filled(path, 0, 1, 2))


def test_attention_alone_leaves_a_shared_cache_unchanged(path):
    batch = Batch(path, [(1, 500), (20, 30)], sparse=SMALL)
    raw = torch.empty(0, dtype=torch.int8, device=path.device).set_(batch.cache.k.untyped_storage())
    before = raw.clone()
    check_sparse(batch)
    assert torch.equal(raw, before)


def test_sentinels_in_the_block_table_are_not_followed(path):
    batch = Batch(path, [(1, 640), (20, 30), (1, 64)], sparse=SMALL)
    expected = batch.run()
    batch.table[torch.arange(11, device=path.device) * 64 >= batch.seq_lens[:, None]] = -1
    assert torch.equal(batch.run(), expected)


def test_work_follows_live_lengths_not_the_maximum(kernels):
    """The same items, on the same grids, under a table for 8k tokens and one for 1M."""
    batch, seen = Batch(kernels, [(1, 3000), (70, 500), (1, 200)], sparse=SMALL), []
    for max_len in 8192, 1 << 20:
        batch.table = torch.nn.functional.pad(
            batch.table, (0, max_len // 64 - batch.table.shape[1])
        )
        lists = [launch.work for stage in batch.plan().stages for launch in stage.scheduled]
        seen.append([(len(work.items), work.items[: work.counts[0]].tolist()) for work in lists])
    assert seen[0] == seen[1]
    assert sum(bool(items) for _, items in seen[0]) == 3  # prefill, decode and the draw


def test_do_not_specialize_names_real_arguments():
    """Triton ignores a name that it does not know, and would then compile while serving."""
    lists = 0
    for file in Path(*nsa_kernels.__path__).rglob("*.py"):
        pattern = r"@triton.jit\((.*?)\)\ndef \w+\((.*?)\) ->"
        for names, arguments in re.findall(pattern, file.read_text(), re.DOTALL):
            assert set(re.findall(r'"(\w+)"', names)) <= set(re.findall(r"(\w+):", arguments)), file
            lists += 1
    assert lists >= 8
