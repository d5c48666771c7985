"""Multi-head latent attention in both of its forms, against float64."""

import pytest
import torch

from attention.test_features import fp8_dtype
from nsa_backend import LatentCache, mla_attention, write_latents
from nsa_backend._core.layer_spec import LayerSpec
from nsa_backend._methods.mla import ABSORBED, EXPANDED
from nsa_backend._triton.stages import cascade
from nsa_backend._triton.stages.latent import LatentCascade
from nsa_kernels.common.score_mod import ScoreMod
from support import oracle
from support.batches import Batch, poisoned
from support.latents import SCALE, LatentBatch


def decodes(path, queries=1):
    return [(queries, path.size(700, 30000)), (1, 1), (queries, path.size(130, 4099))]


@pytest.mark.parametrize(("heads", "queries"), [(16, 1), (5, 1), (16, 2), (16, 4), (128, 1)])
def test_decode_and_verify(path, heads, queries):
    LatentBatch(path, decodes(path, queries), heads, path.size(64, 512), 64).check()


@pytest.mark.parametrize(("rank", "rope"), [(512, 64), (256, 64), (512, 0), (128, 64)])
def test_every_width(path, rank, rope):
    LatentBatch(path, decodes(path), 8, rank, rope).check()


@pytest.mark.parametrize("page", [1, 16, 80])
def test_long_runs_beside_decodes(path, page):
    lengths = [(1, 200), (path.size(40, 700), path.size(300, 5000)), (21, 21)]
    LatentBatch(path, lengths, page=page).check()


@pytest.mark.parametrize("queries", [1, 4])
def test_an_fp8_cache(path, queries):
    fp8 = fp8_dtype(path, "e4m3")
    LatentBatch(path, decodes(path, queries), 16, path.size(64, 512), 64, fp8=fp8).check()


def test_parts_of_a_query_past_the_range_of_float16(gpu):
    """An fp8 cache is read in float16, and each part of q is scaled to fit by itself."""
    batch = LatentBatch(gpu, decodes(gpu), fp8=fp8_dtype(gpu, "e4m3"))
    batch.q[..., -1] = 2.0**20
    for k in batch.k:
        k[..., -1] = 0
    batch.write()
    batch.check()


def sharing(path, rank, heads=16, **options):
    pages = path.size(8, 512)
    lengths = [(queries, 64 * pages + own) for queries, own in [(1, 9), (2, 70), (1, 1)] * 3]
    batch = LatentBatch(path, lengths, heads, rank, 64, **options)
    for request in range(1, len(lengths)):
        batch.share(request, 0, slice(pages))
    return batch


def test_a_shared_prefix_is_read_together(kernels, monkeypatch):
    monkeypatch.setattr(cascade, "_SPARED_PER_UNIT", 16)
    batch = sharing(kernels, kernels.size(64, 512))
    layer = LayerSpec.of(batch.q, batch.latent_cache._view)
    plan = ABSORBED.plan(batch.metadata(max_decode_len=2), layer, len(batch.q))
    assert plan.stage(LatentCascade).prefixes.own_from.min() >= 512
    batch.check()


def test_the_log_sum_exp_and_padding(path):
    batch = LatentBatch(path, [(1, 300), (2, 90)])
    expected, batch.q = batch.expected(), torch.cat([batch.q, batch.q])
    batch.seq_lens[0] = 0
    out, lse = batch.run(return_lse=True)
    oracle.assert_close(out[1:3], expected[1:])
    logits = batch.q[2].double() @ batch.k[1][:, 0].double().T * SCALE
    torch.testing.assert_close(lse[2].double(), logits.logsumexp(1), atol=2e-3, rtol=0)
    padding = [0, 3, 4, 5]
    assert not out[padding].any() and lse[padding].isneginf().all()


def check_expanded(batch):
    out = poisoned((*batch.q.shape[:2], batch.cache.v_head_dim), batch.q.dtype, batch.q.device)
    plan = EXPANDED.plan(batch.metadata(), LayerSpec.of(batch.q, batch.cache), len(batch.q))
    plan.run(out, batch.q, batch.cache._view, ScoreMod(SCALE, None, None, None))
    oracle.assert_close(out, batch.expected(scale=SCALE))


@pytest.mark.parametrize("dims", [(192, 128), (256, 256), (96, 64), (160, 96)], ids=str)
def test_the_expanded_form(path, dims):
    lengths = [(path.size(140, 3000), path.size(400, 9000)), (1, 70), (33, 33)]
    check_expanded(Batch(path, lengths, (2, 2), *dims))


@pytest.mark.parametrize(
    ("shape", "rank", "message"),
    [
        ((4, 64, 1, 576), 512, r"must be \[pages, page_size, rank \+ rope_dim\]"),
        ((4, 64, 640), 512, "a rotary part of 128 is not supported"),
        ((4, 64, 448), 384, "a latent of 384"),
    ],
)
def test_a_cache_of_another_shape_is_refused(shape, rank, message):
    with pytest.raises(ValueError, match=message):
        LatentCache(torch.zeros(shape), rank)


def test_bad_arguments_are_named():
    cache, lengths = LatentCache(torch.zeros(2, 16, 128), 64), torch.tensor([0, 1]).int()
    batch = lengths[None], lengths, lengths[1:]
    with pytest.raises(ValueError, match=r"q must be \[tokens, heads, 128\]"):
        mla_attention(torch.zeros(1, 4, 64), cache, *batch, scale=1)
    with pytest.raises(ValueError, match="block_table addresses 32"):
        mla_attention(torch.zeros(1, 4, 128), cache, *batch[:2], lengths[1:] * 33, scale=1)
    with pytest.raises(TypeError, match="cache must be a LatentCache"):
        mla_attention(torch.zeros(1, 4, 128), torch.zeros(2, 16, 128), *batch, scale=1)
    with pytest.raises(ValueError, match="slot 32 is outside"):
        write_latents(cache, torch.zeros(1, 64), torch.zeros(1, 64), torch.tensor([32]))
    with pytest.raises(ValueError, match="must be contiguous"):
        LatentCache(torch.zeros(2, 128, 16).transpose(1, 2), 64)
