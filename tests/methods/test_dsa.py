"""DeepSeek's sparse attention: the indexer's cache, its exact top-k, and attention over that."""

import pytest
import torch

from attention.test_features import fp8_dtype
from conftest import TORCH
from nsa_backend import IndexCache, LatentCache, write_index_keys
from nsa_backend._core.latent_cache import PackedLatentCache
from nsa_backend._core.layer_spec import LayerSpec, Limits
from nsa_backend._methods.dsa import Dsa, DsaConfig
from nsa_backend._methods.mla import store_latents
from nsa_backend._triton import indexer
from nsa_kernels.common.gpus import KNOWN_GPUS
from nsa_kernels.common.score_mod import ScoreMod
from nsa_kernels.selection import token_topk
from support import oracle
from support.batches import poisoned
from support.latents import SCALE, DsaBatch


def mixed(path):
    """Contexts under the top-k, around it, under 8 times it, and far over."""
    topk = path.size(16, 2048)
    lengths = [(1, 1), (3, topk + 1), (1, 5 * topk), (2, 8 * topk + 1), (1, 60 * topk + 3)]
    return lengths, topk


@pytest.mark.parametrize("page", [16, 64])
def test_decode_and_verify(path, page):
    sizes = dict(heads=16, rank=512, rope=64, index_heads=64, index_dim=128) if path.on_gpu else {}
    DsaBatch(path, *mixed(path), page=page, **sizes).check()


def test_a_chunk_in_several_passes(path, monkeypatch):
    queries, context, topk = path.size((9, 300, 24), (700, 20000, 2048))
    monkeypatch.setattr(indexer, "RANK_BYTES", context * queries * 2)
    DsaBatch(path, [(1, context // 2), (queries, context)], topk, index_heads=20).check()


def test_an_fp8_cache_and_many_heads(path):
    lengths, topk = mixed(path)
    DsaBatch(path, lengths[1:3], topk, heads=128, fp8=fp8_dtype(path, "e4m3")).check()


def test_sinks(path):
    """As Hy4 has them. The long context is split, and its sinks must count once."""
    lengths, topk = [(3, 9), (1, path.size(900, 9000))], path.size(512, 2048)
    batch = DsaBatch(path, lengths, topk, heads=20)
    sinks, indices = 5 + batch.draw(20).float(), batch.select()
    out, view = poisoned((4, 20, batch.rank), path.dtype, path.device), batch.latent_cache._view
    plan = Dsa(DsaConfig(topk)).plan(batch.metadata(), LayerSpec.of(batch.q, view), 4)
    plan.run(out, batch.q, view, ScoreMod(SCALE, None, None, sinks), token_indices=indices)
    oracle.assert_close(out, batch.expected(batch.check_lists(indices), sinks=sinks))


def check_packed(path):
    """The groups of a latent differ in size, and each has only the bits that fp8 keeps."""
    topk, fp8 = path.size(48, 2048), fp8_dtype(path, "e4m3")
    batch = DsaBatch(path, [(2, path.size(300, 9000)), (1, 20)], topk, heads=16, rank=512)
    for k in batch.k:
        groups = (3 * k[:, 0, :512]).round().clamp(-7, 7).unflatten(1, (4, 128))
        k[:, 0, :512] = (groups * (batch.draw(len(k), 4, 1).round() - 2).exp2()).flatten(1)
        k[:, 0, 512:] = k[:, 0, 512:].bfloat16()
    rows = poisoned((batch.cache.pages, 64, 656), fp8, path.device)
    cache, k, slots = PackedLatentCache(rows), torch.cat(batch.k)[:, 0], batch.every_slot()
    store_latents(cache, k[:, :512], k[:, 512:], slots)
    store_latents(cache, k[:1, :512] * 0, k[:1, 512:], slots[:1] * 0 - 1)  # padding

    row = rows.view(torch.uint8).flatten(0, 1)[slots]
    groups = row[:, :512].view(fp8).float().unflatten(1, (4, 128))
    scales = row[:, 512:528].view(torch.float32)
    assert torch.equal((groups * scales[..., None]).flatten(1), k[:, :512].float())
    assert torch.equal(row[:, 528:].view(torch.bfloat16), k[:, 512:].bfloat16())

    indices, out = batch.select(), poisoned((3, 16, 512), path.dtype, path.device)
    method, view = Dsa(DsaConfig(topk, packed=True)), cache._view
    plan = method.plan(batch.metadata(), LayerSpec.of(batch.q, view), 3)
    plan.run(out, batch.q, view, ScoreMod(SCALE, None, None, None), token_indices=indices)
    oracle.assert_close(out, batch.expected(batch.check_lists(indices)))


def test_the_packed_format(quick):
    check_packed(quick)


def test_more_candidates_than_registers_hold(kernels, monkeypatch):
    monkeypatch.setattr(token_topk, "_MOST_HELD", kernels.size(32, 16384))
    batch = DsaBatch(kernels, [(1, kernels.size(900, 1 << 20))], kernels.size(16, 4096))
    batch.check_lists(batch.select())


@pytest.mark.parametrize("levels", [1, 2, 7])
def test_of_equal_scores_the_earlier_key_wins(path, levels):
    """Small integers make every score exact. They are negative, zero or positive."""
    lengths, topk = mixed(path)
    batch = DsaBatch(path, lengths, topk)
    batch.index_q = torch.eye(8, 32, device=path.device).expand(8, -1, -1).to(batch.index_q.dtype)
    batch.weights = torch.tensor([1.0, -1] + [0] * 6, device=path.device).repeat(8, 1)
    batch.weights[1::2, 0] = -1
    batch.index_keys = [keys.abs().round() % levels for keys in batch.index_keys]
    batch.write_index()
    lists = iter(batch.select().tolist())
    for request in range(len(lengths)):
        for scores in batch.scores(request).tolist():
            seen = [key for key, score in enumerate(scores) if score > -torch.inf]
            best = sorted(sorted(seen, key=lambda key: (-scores[key], key))[:topk])
            assert next(lists) == best + [-1] * (topk - len(best))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_scores_of_nan_still_give_valid_lists(path):
    batch = DsaBatch(path, [(2, path.size(300, 50000))], path.size(16, 2048))
    batch.weights[0] = torch.nan
    indices = batch.select()
    assert (indices.diff() > 0).all() and indices.min() >= 0
    assert indices[0].max() < batch.lengths[0][1] - 1


def test_padding_has_no_keys(path):
    batch = DsaBatch(path, [(1, 50), (1, 90)], 16)
    expected = batch.expected(batch.check_lists(batch.select()))
    batch.seq_lens[0] = 0
    batch.q, batch.weights = batch.q.repeat(2, 1, 1), batch.weights.repeat(2, 1)
    batch.index_q = batch.index_q.float().repeat(2, 1, 1).to(batch.index_q.dtype)
    indices = batch.select()
    out = batch.run(token_indices=indices)
    oracle.assert_close(out[1:2], expected[1:])
    assert (indices[[0, 2, 3]] == -1).all() and not out[[0, 2, 3]].any()


def test_a_key_is_rounded_by_the_least_power_of_two_that_fits(quick):
    pool = torch.zeros(3, 16, 132, dtype=torch.uint8, device=quick.device)
    cache, limit = IndexCache(pool), torch.finfo(IndexCache(pool).dtype).max
    keys = torch.randn(40, 128, generator=torch.Generator().manual_seed(0)).to(quick.device)
    keys *= torch.logspace(-3, 3, 40, device=quick.device)[:, None]
    keys[1, 0] = limit  # exactly
    write_index_keys(cache, keys, torch.arange(-1, 39, device=quick.device))

    pages = pool.flatten(1)
    scales = pages[:, 16 * 128 :].contiguous().view(torch.float32).flatten()[:39]
    stored = pages[:, : 16 * 128].contiguous().view(cache.dtype).reshape(-1, 128).float()
    expected = (keys[1:].double().abs().amax(1) / limit).log2().ceil().exp2().float()
    assert torch.equal(scales, expected) and scales[0] == 1 and not stored[39:].any()
    assert torch.equal(stored[:39], (keys[1:] / scales[:, None]).to(cache.dtype).float())


@pytest.mark.parametrize("wrong", [[0, 0, 1], [0, -1, 1], [0, 1, 9], [0, 1, -1]])
def test_a_wrong_list_is_refused(wrong):
    with pytest.raises(ValueError, match="token_indices is wrong for request 0"):
        DsaBatch(TORCH, [(1, 9)], 3).run(token_indices=torch.tensor([wrong]).int())


def test_what_dsa_cannot_address_is_refused():
    with pytest.raises(ValueError, match="multiple of 16 tokens"):
        IndexCache(torch.zeros(2, 8, 132, dtype=torch.uint8))
    with pytest.raises(ValueError, match="at most 4096 keys"):
        DsaBatch(TORCH, [(1, 9)], 5000).select()
    batch = DsaBatch(TORCH, [(1, 9)], 3)
    batch.latent_cache = LatentCache(torch.zeros(2, 64 * 128 + 8)[:, 8:].view(2, 64, 128), 64)
    with pytest.raises(ValueError, match="a whole number of rows apart"):
        batch.run(token_indices=batch.select())


@pytest.mark.parametrize("arch", KNOWN_GPUS)
@pytest.mark.parametrize("max_len", [1 << 17, 1 << 20, 1 << 24])
def test_the_workspace_is_bounded(arch, max_len):
    layer, limits = LayerSpec(16, 1, (576, 512)), Limits(8192, 1024, max_len)
    assert Dsa(DsaConfig()).workspace_bytes(KNOWN_GPUS[arch], layer, limits) <= 512 << 20
