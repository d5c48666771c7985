"""What models and operators turn on, one feature at a time, against the oracle."""

import pytest
import torch
import triton.language as tl

from methods.test_sparse import SMALL, check_sparse
from nsa_backend._core.batch import BatchMetadata
from nsa_backend._serving.layer import Layer, PlanCache
from nsa_kernels.common.gpus import gpu_of
from nsa_kernels.common.score_mod import ScoreMod
from support import oracle
from support.batches import Batch, poisoned

MIXED = [(1, 700), (40, 100), (3, 500)]


def per_head(path, option, heads=4):
    return {
        "softcap": {"softcap": 2.5},
        "sinks": {"sinks": torch.linspace(-2, 9, heads, device=path.device).to(path.dtype)},
        "alibi": {"alibi_slopes": 2 ** -torch.linspace(3, 9, heads, device=path.device)},
    }[option]


def fp8_dtype(path, flavour):
    e4m3, e5m2 = gpu_of(torch.empty(0, device=path.device).device).fp8_dtypes
    return e4m3 if flavour == "e4m3" else e5m2


def fp8_batch(path, flavour, *arguments, **options):
    """The interpreter rounds to fp8 wrongly, so it gets numbers that need no rounding."""
    dtype = fp8_dtype(path, flavour)
    scales = (
        dict(k_scale=0.5, v_scale=4.0)
        if path.name == "interpreter"
        else dict(k_scale=0.3, v_scale=0.02)
    )
    batch = Batch(path, *arguments, cache_dtype=dtype, **scales, **options)
    if path.name == "interpreter":
        for request in range(len(batch.lengths)):
            normal = (x.where(x.abs() > 0.1, 0) for x in batch.stored(request))
            batch.k[request], batch.v[request] = (x.to(path.dtype) for x in normal)
        batch.write()
    return batch


def run_layer(batch, window=None, spans_in_window=False, logits=None, **step_options):
    """As an engine's adapter runs it."""
    logits = logits or ScoreMod(batch.cache.head_dim**-0.5, None, None, None)
    out = poisoned(batch.q.shape, batch.q.dtype, batch.q.device)
    layer = Layer(logits, batch.q.device, window=window, spans_in_window=spans_in_window)
    layer.attend(out, batch.q, batch.cache, PlanCache(batch.metadata(**step_options)))
    return out


def expected_with(batch, sees):
    """`sees(request, query positions [n, 1], key positions)` gives the mask."""
    outs = []
    for request, (queries, length) in enumerate(batch.lengths):
        key = torch.arange(length, device=batch.path.device)
        query = torch.arange(length - queries, length, device=batch.path.device)[:, None]
        seen = sees(request, query, key).expand(queries, length)
        outs.append(oracle.attention(batch.queries(request), *batch.stored(request), seen=seen))
    return torch.cat(outs)


@pytest.mark.parametrize("option", ["softcap", "sinks", "alibi"])
def test_logit_options(path, option):
    batch = Batch(path, MIXED, sparse=SMALL)
    options = per_head(path, option)
    oracle.assert_close(batch.run(sparse=None, **options), batch.expected(**options))
    check_sparse(batch, **options)


def test_alibi_on_the_root_of_the_distance(path):
    batch, slopes = Batch(path, MIXED), 8 * per_head(path, "alibi")["alibi_slopes"]
    out = run_layer(batch, logits=ScoreMod(64**-0.5, None, slopes, None, tl.constexpr(True)))
    oracle.assert_close(out, batch.expected(alibi_slopes=slopes, alibi_sqrt=True))


@pytest.mark.parametrize("flavour", ["e4m3", "e5m2"])
def test_fp8_cache(path, flavour):
    batch = fp8_batch(path, flavour, MIXED, dim=128, sparse=SMALL)
    oracle.assert_close(batch.run(sparse=None), batch.expected())
    check_sparse(batch)


def test_fp8_cache_with_queries_beyond_float16(gpu):
    batch = fp8_batch(gpu, "e4m3", MIXED, dim=128)
    batch.q *= 2**20
    batch.check(scale=2**-20 / 11)


@pytest.mark.parametrize(("dim", "v_dim"), [(32, 32), (192, 128), (64, 96), (512, 512)])
@pytest.mark.slow_in_interpreter
def test_head_sizes(path, dim, v_dim):
    batch = Batch(path, [(1, 500), (20, 60)], dim=dim, v_dim=v_dim, sparse=SMALL)
    oracle.assert_close(batch.run(sparse=None), batch.expected())
    check_sparse(batch)


@pytest.mark.parametrize(("dim", "v_dim"), [(48, 32), (32, 64), (128, 32)])
def test_a_narrow_head_beside_a_wide_one(path, dim, v_dim):
    """An fp8 K and V are widened into one buffer, which ptxas has got wrong for these sizes."""
    batch = fp8_batch(path, "e5m2", [(70, 300), (8, 200)], heads=(8, 1), dim=dim, v_dim=v_dim)
    batch.check(window=150)


def test_a_group_larger_than_a_tile(path):
    batch = Batch(path, [(1, 500), (9, 40)], heads=(71, 1), dim=32, sparse=SMALL)
    oracle.assert_close(batch.run(sparse=None), batch.expected())
    check_sparse(batch)


@pytest.mark.parametrize("window", [None, 20])
def test_non_causal(path, window):
    batch = Batch(path, [(4, 300), (70, 90)])
    expected = expected_with(batch, lambda _, query, key: (query - key).abs() < (window or 999))
    oracle.assert_close(run_layer(batch, window, causal=False), expected)


def test_causal_by_request(path):
    batch, causal = Batch(path, [(4, 300), (70, 90), (30, 30)]), [False, True, False]
    expected = expected_with(batch, lambda r, query, key: (key <= query) | (not causal[r]))
    oracle.assert_close(run_layer(batch, causal=torch.tensor(causal, device=path.device)), expected)


def test_cross_attention_with_more_queries_than_keys(path):
    batch = Batch(path, [(50, 7), (1, 200)])
    expected = expected_with(batch, lambda _, query, key: key >= 0)
    oracle.assert_close(run_layer(batch, causal=False), expected)


@pytest.mark.parametrize(("window", "dim"), [(None, 64), (20, 64), (20, 256)])
def test_encoder_attention_needs_no_cache(path, window, dim):
    batch = Batch(path, [(90, 90), (3, 3), (41, 41)], dim=dim)
    step = BatchMetadata(batch.table, batch.starts, batch.seq_lens * 0, 90, causal=False)
    out = poisoned(batch.q.shape, path.dtype, path.device)
    layer = Layer(ScoreMod(dim**-0.5, None, None, None), path.device, window=window)
    layer.attend_uncached(out, batch.q, torch.cat(batch.k), torch.cat(batch.v), step)
    expected = expected_with(batch, lambda _, query, key: (query - key).abs() < (window or 999))
    oracle.assert_close(out, expected)


@pytest.mark.parametrize(("window", "in_window"), [(None, False), (16, False), (16, True)])
def test_image_spans_are_bidirectional(path, window, in_window):
    """The second image runs past the tokens that are cached so far."""
    batch, images = Batch(path, [(1, 200), (150, 170)]), [[(5, 50)], [(10, 99), (160, 300)]]
    spans = torch.full((151, 2), -1, dtype=torch.int32, device=path.device)
    spans[1:81], spans[141:] = (spans.new_tensor(image) for image in images[1])

    def sees(request, query, key):
        near = query - key < (window or 999)
        same = (
            sum((a <= query) & (query <= b) & (a <= key) & (key <= b) for a, b in images[request])
            > 0
        )
        return ((key <= query) & near) | (same & near if in_window else same)

    oracle.assert_close(
        run_layer(batch, window, in_window, spans=spans), expected_with(batch, sees)
    )


@pytest.mark.parametrize("window", [None, 100])
def test_batch_invariance(path, window):
    """A query gives the same bits in a prompt, in a decode step, alone and in a batch."""
    long = path.size(300, 9000)
    batch = Batch(path, [(40, long), (1, 150), (3, 70)])
    together = run_layer(batch, window, batch_invariant=True)
    oracle.assert_close(together, batch.expected(window=window))
    q = batch.q
    for query in 0, 17, 39:
        batch.lengths, batch.q, batch.table = [(1, 0)], q[query : query + 1], batch.table[:1]
        batch.starts = batch.starts.new_tensor([0, 1])
        batch.seq_lens = batch.starts.new_tensor([long - 39 + query])
        assert torch.equal(run_layer(batch, window, batch_invariant=True)[0], together[query])
