"""Attention without a causal mask, its log-sum-exp, and the merge of two results."""

import pytest
import torch

from conftest import TORCH
from nsa_backend import NSAConfig, SparseConfig, merge_attention, paged_attention
from support import oracle
from support.batches import Batch
from support.selections import run_decode, run_prefill


def logits_of(batch, request):
    """[queries, heads, keys], with no mask."""
    q, (k, _) = batch.queries(request).double(), batch.stored(request)
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    return torch.einsum("nhd,khd->nhk", q, k) * q.shape[2] ** -0.5


def seen_by(batch, request, causal, window=None):
    queries, keys = batch.lengths[request]
    distance = (torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)).to(batch.q.device)
    return (distance.abs() < (window or 2**30)) & ((distance >= 0) | (not causal))


def assert_lse(lse, expected, path):
    assert lse.dtype == torch.float32
    tolerance = 2e-5 if path is TORCH else 5e-3
    torch.testing.assert_close(lse.double(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("option", [None, "window", "sinks"])
def test_the_output_and_its_log_sum_exp(path, causal, option):
    lengths = [(1, path.size(600, 40_000)), (70, path.size(150, 3000)), (3, 3)]
    if not causal and option != "window":
        lengths += [(90, 5), (3, 1)]  # more queries than keys, as in cross attention
    batch, window = Batch(path, lengths), 40 if option == "window" else None
    sinks = torch.arange(4.0, device=path.device) * 2 if option == "sinks" else None
    out, lse = batch.run(causal=causal, window=window, sinks=sinks, return_lse=True)
    for request, rows in enumerate(map(slice, batch.starts[:-1], batch.starts[1:])):
        seen, q = seen_by(batch, request, causal, window), batch.queries(request)
        expected = oracle.attention(q, *batch.stored(request), seen=seen, sinks=sinks)
        oracle.assert_close(out[rows], expected)
        total = logits_of(batch, request).masked_fill(~seen[:, None], -torch.inf).logsumexp(2)
        assert_lse(lse[rows], total if sinks is None else total.logaddexp(sinks.double()), path)


@pytest.mark.parametrize("with_sinks", [False, True])
def test_rows_without_keys(path, with_sinks):
    """A sink counts even there, so that a merge with an empty side keeps it."""
    batch = Batch(path, [(2, 70), (40, 70), (1, 70), (3, 70)])
    sinks = torch.arange(4.0, device=path.device) if with_sinks else None
    batch.seq_lens[1:3] = 0
    arguments = batch.table[:3], batch.starts[:4], batch.seq_lens[:3]
    out, lse = paged_attention(batch.q, batch.cache, *arguments, sinks=sinks, return_lse=True)
    assert lse[:2].isfinite().all() and not out[2:].any()
    empty = torch.full_like(lse[2:], -torch.inf) if sinks is None else sinks.expand_as(lse[2:])
    torch.testing.assert_close(lse[2:], empty)
    arguments = batch.table[:0], batch.starts[:1], batch.seq_lens[:0]
    out, lse = paged_attention(batch.q, batch.cache, *arguments, sinks=sinks, return_lse=True)
    torch.testing.assert_close(lse[2:], empty)


def test_a_cascade_over_a_prefix_equals_one_call(path):
    batch = Batch(path, [(1, 200), (30, 170), (2, 131)])
    for request in 1, 2:
        batch.share(request, 0, slice(0, 2))
    q, cache, table, starts, lengths = (
        batch.q,
        batch.cache,
        batch.table,
        batch.starts,
        batch.seq_lens,
    )
    sinks = torch.arange(4.0, device=path.device) * 2
    as_one_request = table[:1], starts[[0, -1]], lengths.new_tensor([128])
    prefix = paged_attention(q, cache, *as_one_request, causal=False, return_lse=True)
    own = paged_attention(
        q, cache, table[:, 2:], starts, lengths - 128, sinks=sinks, return_lse=True
    )
    out, lse = merge_attention(*prefix, *own)
    oracle.assert_close(out, batch.expected(sinks=sinks))
    assert_lse(lse, batch.run(sinks=sinks, return_lse=True)[1].double(), path)


def test_a_side_without_keys_is_not_read():
    out, lse = torch.randn(2, 3, 4, 8), torch.randn(2, 3, 4) * 1e4
    nothing = torch.full_like(out, torch.nan), torch.full_like(lse, -torch.inf)
    for merged in merge_attention(out, lse, *nothing), merge_attention(*nothing, out, lse):
        torch.testing.assert_close(merged, (out, lse), atol=0, rtol=0)
    torch.testing.assert_close(merge_attention(*nothing, *nothing), (out * 0, nothing[1]))


def test_sparse_decode_counts_each_token_as_often_as_it_stands_for(path):
    """With q = 0 every logit is 0, so the sum is of those counts, and near the number of keys."""
    batch = Batch(path, [(1, 1100), (2, 200)], sparse=SparseConfig(256, local=2, exact_below=0))
    batch.q.zero_()
    _, lse = batch.run(return_lse=True)
    _, (drawn,) = run_decode(batch)
    assert drawn.max() == 4 and (drawn.sum(-1) == drawn[0].sum()).all()
    assert drawn[0].sum().item() == pytest.approx(1100, rel=0.02)
    sums = lse.new_tensor([[drawn[0].sum().item()], [199], [200]])
    assert_lse(lse, sums.double().log().expand(3, 4), path)


def test_sparse_prefill_counts_each_block_as_often_as_it_was_drawn(path):
    sparse = SparseConfig(256, local=2, exact_below=0, prefill=True, prefill_budget=64)
    batch = Batch(path, [(256, 1024)], heads=(1, 1), sparse=sparse)
    batch.q.zero_()
    counted, (drawn,) = batch.run(return_lse=True)[1].exp().round()[:, 0], run_prefill(batch)[1]
    before = 64 * int(drawn[0, :-2].sum())
    assert drawn.max() == 4 and counted[-1] == 1024
    assert counted[:128].tolist() == list(range(before + 1, before + 129))


@pytest.mark.parametrize(
    ("lengths", "sparse", "options", "message"),
    [
        ((1, 70), SparseConfig(), {"causal": False}, "selection is causal"),
        ((1, 70), None, {"causal": False, "alibi_slopes": torch.ones(4)}, "ALiBi is causal"),
        ((9, 5), None, {"causal": False, "window": 4}, "seq_lens must count"),
        ((1, 70), NSAConfig(), {"return_lse": True, "gates": torch.ones(1, 4, 3)}, "three softmax"),
    ],
)
def test_what_is_not_defined_is_refused(lengths, sparse, options, message):
    with pytest.raises(ValueError, match=message):
        Batch(TORCH, [lengths], sparse=sparse).run(**options)
