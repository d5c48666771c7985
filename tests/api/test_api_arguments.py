"""Every public argument: a wrong type, a bad scale or shared memory is an error that names it."""

import copy
import inspect

import numpy as np
import pytest
import torch

import nsa_backend
from conftest import TORCH
from nsa_backend import (
    IndexCache,
    LatentCache,
    NSAConfig,
    PagedKVCache,
    SparseConfig,
    convert_cache,
    dsa_topk,
    merge_attention,
    mla_attention,
    nsa_forward,
    paged_attention,
    refresh_summaries,
    selection_attention,
    view_cache,
    write_index_keys,
    write_kv,
    write_latents,
)
from support import oracle
from support.batches import Batch
from support.latents import DsaBatch


def right_calls():
    """Each public function, with arguments that it accepts."""
    batch = Batch(TORCH, [(1, 70)], sparse=SparseConfig())
    cache, slots, k = batch.cache, batch.slots(0), batch.k[0]
    packed, gate = convert_cache(cache, "packed"), torch.ones(1, 1, 4)
    selection = {"sparse": cache.sparse, "summaries": cache.summaries}
    plain = {"q": batch.q[None], "k": k[None], "v": k[None]}
    dsa = DsaBatch(TORCH, [(1, 70)], 16)
    requests = {"block_table": dsa.table, "query_start": dsa.starts, "seq_lens": dsa.seq_lens}
    latents, rotary = dsa.k[0][:, 0].chunk(2, dim=1)
    return {
        LatentCache: {"tensor": dsa.rows[:, 0], "rank": 64},
        IndexCache: {"tensor": torch.zeros(1, 16, 36, dtype=torch.uint8)},
        write_latents: {"cache": dsa.latent_cache, "latents": latents, "rotary": rotary}
        | {"slots": slots},
        write_index_keys: {"cache": dsa.index_cache, "keys": dsa.index_keys[0], "slots": slots},
        mla_attention: {"q": dsa.q, "cache": dsa.latent_cache, "scale": 0.1, **requests},
        dsa_topk: {"q": dsa.index_q, "weights": dsa.weights, "cache": dsa.index_cache, **requests},
        NSAConfig: {},
        SparseConfig: {},
        PagedKVCache: {"k": cache.k, "v": cache.v, **selection},
        PagedKVCache.from_packed: {"k": packed.k, "v": packed.v, **selection},
        PagedKVCache.allocate: {"pages": 1, "page_size": 64, "kv_heads": 1, "head_dim": 32},
        write_kv: {"cache": cache, "k": k, "v": k, "slots": slots},
        refresh_summaries: {"cache": cache, "slots": slots},
        paged_attention: {"q": batch.q, "cache": cache, "block_table": batch.table}
        | {"query_start": batch.starts, "seq_lens": batch.seq_lens},
        merge_attention: {"out_a": batch.q, "lse_a": gate[0], "out_b": batch.q, "lse_b": gate[0]},
        convert_cache: {"source": cache, "target": "NHD"},
        nsa_forward: {**plain, "g_cmp": gate, "g_slc": gate, "g_swa": gate, "config": NSAConfig()},
        selection_attention: {**plain, "block_indices": torch.zeros(1, 1, 2, 1).int()},
    }


def test_every_argument_is_named_when_its_type_is_wrong():
    calls = right_calls()
    assert {getattr(nsa_backend, name) for name in nsa_backend.__all__} <= {*calls, view_cache}
    for function, right in calls.items():
        function(**right)
        for name, parameter in inspect.signature(function).parameters.items():
            wrong = [object(), [1], 1j, np.ones(2), torch.ones(2, 2).to_sparse(), "1", None]
            if parameter.default is None or name in ("dtype", "prefill"):
                wrong.pop()
            for value in wrong:
                with pytest.raises((TypeError, ValueError), match=rf"\b({name}|unknown layout)\b"):
                    function(**right | {name: value})
                    pytest.fail(f"{function.__name__} took {name}={value!r}")


POOL, K = torch.zeros(1, 1, 16, 1, 64), torch.zeros(2, 16, 1, 32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: view_cache(None, POOL), "unknown layout None"),
        (lambda: view_cache("NHD", K, K.numpy()), r"tensors\[1\] must be a tensor, not ndarray"),
        (lambda: view_cache("LBNHC", POOL, layer=0.0), "layer must be an integer"),
        (lambda: view_cache("LBNHC", POOL, head_dim="32"), "head_dim must be an integer"),
        (lambda: view_cache("LBNHC", POOL, head_dim=64), "head_dim is 64, but K and V together"),
        (lambda: view_cache("LBNHC", torch.zeros(1, 1, 1, 1, 65)), "give head_dim"),
        (lambda: view_cache("NHD", K, K, head_dim=64), "head_dim is 64, but as NHD k has"),
        (lambda: PagedKVCache.allocate(1, 16, 1, 32, "bfloat16"), "dtype must be a torch.dtype"),
        (lambda: PagedKVCache.allocate(1, 16, 1, 32, torch.float64), "dtype torch.float64 is not"),
        (lambda: PagedKVCache.allocate(1, 16, 1, -32), "head_dim is -32"),
        (lambda: PagedKVCache.allocate(1, 16, 1, 32, v_head_dim=0), "v_head_dim is 0"),
        (lambda: PagedKVCache.allocate(1, 16, 1, 32, device="rocm"), "device='rocm' cannot be"),
        (lambda: convert_cache(PagedKVCache(*[K.to("meta")] * 2), PagedKVCache(K, K)), "no data"),
    ],
)
def test_a_bad_argument(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_numpy_numbers_and_scalar_tensors_are_numbers():
    batch = Batch(TORCH, [(2, 70)], dim=np.int64(32))
    out = batch.run(scale=torch.tensor(0.25), softcap=np.float32(3))
    oracle.assert_close(out, batch.expected(scale=0.25, softcap=3))
    assert view_cache("LBNHC", POOL, layer=np.int64(0), head_dim=np.int32(32)).head_dim == 32


@pytest.mark.parametrize("value", [0.0, -1.0, torch.nan, torch.inf, 1e-60, 1e60])
def test_a_scale_must_be_positive_in_float32(path, value):
    k = K.to(path.device)
    for name in "k_scale", "v_scale":
        for scale in value, torch.tensor(value, dtype=torch.float64).float().to(path.device):
            with pytest.raises(ValueError, match=f"{name} must be positive and finite"):
                PagedKVCache(k, k, **{name: scale})
    for name in "scale", "softcap":
        with pytest.raises(ValueError, match=f"{name} must be positive and finite"):
            Batch(TORCH, [(1, 1)]).run(**{name: value})


def test_a_scale_that_changes_in_place_is_followed_and_on_the_cpu_checked():
    batch, scale = Batch(TORCH, [(2, 70)]), torch.ones(1)
    batch.cache = PagedKVCache(batch.cache.k, batch.cache.v, v_scale=scale)
    scale.fill_(3)
    oracle.assert_close(batch.run(), 3 * batch.expected())
    scale.zero_()
    for call in batch.run, batch.write:
        with pytest.raises(ValueError, match="v_scale must be positive"):
            call()


def test_a_cache_keeps_its_attributes_but_not_their_contents():
    batch = Batch(TORCH, [(2, 70)], sparse=SparseConfig())
    cache, public = batch.cache, [name for name in vars(batch.cache) if name[0] != "_"]
    assert "k" in public
    for name in *public, "k_scale", "v_scale":
        with pytest.raises(AttributeError, match=f"a cache's {name} cannot be"):
            setattr(cache, name, cache.k.clone())
    for name in public:
        with pytest.raises(AttributeError, match=f"{name} cannot be deleted"):
            delattr(cache, name)
    cache.v *= 2
    cache.label = "a caller's own"
    oracle.assert_close(batch.run(), 2 * batch.expected())


def attend(batch, **options):
    return paged_attention(
        batch.q, batch.cache, batch.table, batch.starts, batch.seq_lens, **options
    )


def test_an_output_that_would_overwrite_something_is_refused(path):
    batch = Batch(path, [(2, 70)], heads=(2, 2), sparse=SparseConfig())
    cache, out = batch.cache, torch.zeros_like(batch.q)
    count = out.view(torch.int64)[1, 1, :1]
    summaries = cache.summaries[:2, 0, :, : 64 * out.itemsize].view(out.dtype)
    for options, message in [
        ({"out": out[:1].expand_as(out)}, "elements of out share memory"),
        ({"out": out.as_strided(out.shape, (64, 32, 1))}, "elements of out share memory"),
        ({"out": cache.k[0, :2]}, "out shares memory with the cache's k"),
        ({"out": cache.v[1, 5:7]}, "out shares memory with the cache's v"),
        ({"out": summaries}, "out shares memory with the cache's summaries"),
        ({"out": out, "sinks": out[1, 1, -2:]}, "out shares memory with sinks"),
        ({"out": out, "sparse_count": count}, "out shares memory with sparse_count"),
        ({"sparse_count": batch.starts.view(torch.int64)}, "sparse_count shares .* query_start"),
        ({"out": out.clone().requires_grad_()}, "out requires a gradient"),
    ]:
        with pytest.raises(ValueError, match=message):
            attend(batch, **options)
    batch.cache = copy.deepcopy(cache)
    with pytest.raises(ValueError, match="out shares memory with the cache's k"):
        attend(batch, out=batch.cache.k[0, :2])


def test_an_output_may_lie_between_the_rows_of_the_cache_or_on_q(path):
    batch = Batch(path, [(2, 70)], heads=(2, 2))
    pool = batch.q.new_zeros(3, 64, 2, 3, 64)
    batch.cache = convert_cache(batch.cache, PagedKVCache(pool[..., 0, :], pool[..., 2, :]))
    expected = batch.expected()
    oracle.assert_close(attend(batch, out=pool[1, :2, :, 1]), expected)
    oracle.assert_close(attend(batch, out=batch.q), expected)


def test_a_cache_that_overlaps_itself_can_be_read_but_not_written():
    batch = Batch(TORCH, [(2, 70)], heads=(4, 1), sparse=SparseConfig())
    cache, slots, new = batch.cache, batch.slots(0)[:1], torch.ones(2, 1, 2, 64)
    wide = [x.expand(-1, -1, 2, -1) for x in (cache.k, cache.v, cache.summaries)]
    batch.cache = PagedKVCache(*wide[:2], sparse=cache.sparse, summaries=wide[2])
    oracle.assert_close(batch.run(), batch.expected())
    with pytest.raises(ValueError, match="cache cannot be written, since elements of its k"):
        write_kv(batch.cache, *new, slots)
    with pytest.raises(ValueError, match="elements of its summaries share memory"):
        refresh_summaries(batch.cache, slots)
    with pytest.raises(ValueError, match="target cannot be written"):
        convert_cache(convert_cache(batch.cache, "NHD"), batch.cache)

    tied, (k, v) = PagedKVCache(cache.k, cache.k), new[:, :, :1]
    with pytest.raises(ValueError, match="its k and v share memory"):
        write_kv(tied, k, v, slots)
    write_kv(tied, k, k, slots)
    assert tied.v[divmod(int(slots), 64)].eq(1).all()


def test_tokens_may_be_written_from_the_cache_itself(path):
    pool = torch.randn(2, 1, 16, 1, 32).to(path.device, path.dtype)
    cache, before = PagedKVCache(*pool), pool.clone()
    write_kv(cache, cache.v[0, :15], cache.k[0, :15], torch.arange(1, 16, device=path.device))
    assert torch.equal(pool[:, 0, 1:], before.flip(0)[:, 0, :15])


def test_a_write_keeps_no_gradient(path):
    cache = PagedKVCache.allocate(1, 16, 1, 32, path.dtype, path.device)
    new = cache.k.new_ones(1, 1, 32).requires_grad_()
    write_kv(cache, new, new, torch.tensor([3], device=path.device))
    assert cache.v[0, 3].eq(1).all() and not cache.v.requires_grad


def test_checks_make_no_sync_and_work_under_capture(gpu):
    batch = Batch(gpu, [(1, 700), (3, 70)], sparse=SparseConfig(), k_scale=0.5)
    like, scale = batch.cache, torch.full((1,), 0.5, device="cuda")
    selection = {"sparse": like.sparse, "summaries": like.summaries}
    out, slots = torch.empty_like(batch.q), batch.slots(0)
    count = torch.zeros(1, dtype=torch.int64, device="cuda")

    def step():
        write_kv(batch.cache, batch.k[0], batch.v[0], slots)
        refresh_summaries(batch.cache, slots)
        attend(batch, max_query_len=3, sparse=like.sparse, out=out, sparse_count=count)

    step()
    batch.cache = PagedKVCache(like.k, like.v, scale, **selection)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        batch.cache = PagedKVCache(like.k, like.v, scale, **selection)
        with pytest.raises(ValueError, match="give max_query_len"):
            attend(batch)
        with pytest.raises(ValueError, match="scale cannot be read from a GPU tensor"):
            attend(batch, max_query_len=3, scale=scale)
        step()
    out.zero_()
    graph.replay()
    oracle.assert_close(out, batch.expected())
