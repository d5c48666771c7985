"""What sparse decode claims as an estimator, held to exact attention and not to its rule."""

import pytest
import torch

from attention.test_features import fp8_batch, per_head
from methods.test_sparse import SMALL, check_sparse, decodes
from nsa_backend import SparseConfig
from support import oracle_sparse
from support.batches import Batch
from support.selections import run_decode

CONTEXT, TRIALS, APART = 3000, 128, 37  # trials lie far enough apart to have other coins


def relative_errors_of_the_sums(batch, **options):
    """[trials, heads, 2]: of the softmax's denominator, and of its numerator's first channel.

    Each trial is the batch's one query, at the end of a shorter context.
    """
    ((_, decode, v),) = decodes(batch, **options)
    values = v[:, :, 0].T[:, None]
    errors = []
    for context in range(len(v), len(v) - TRIALS * APART, -APART):
        batch.seq_lens.fill_(context)
        out, lse = batch.run(return_lse=True, **options)
        found = lse[0].double().exp()
        masses = decode.logits[..., :context].exp()
        total = (masses.sum(-1) + decode.sinks[..., 0].exp()).flatten()
        weighted = (masses * values[..., :context]).sum(-1).flatten()
        errors.append(torch.stack([found / total, found * out[0, :, 0] / weighted], -1) - 1)
    return torch.stack(errors)


@pytest.mark.parametrize("case", ["plain", "wrong-sketches", "softcap-and-sinks", "fp8"])
def test_both_sums_of_the_softmax_are_unbiased(quick, case):
    """The values are larger where a key weighs less, so a bias in any kind of token shows."""
    lengths, options = [(1, CONTEXT + TRIALS * APART)], {}
    if case == "fp8":
        batch = fp8_batch(quick, "e4m3", lengths, sparse=SMALL)
    else:
        batch = Batch(quick, lengths, sparse=SMALL)
    if case == "softcap-and-sinks":
        options = per_head(quick, "softcap") | per_head(quick, "sinks")
    batch.q /= 2
    products = (batch.k[0] * batch.q[0, ::2]).sum(-1)
    batch.v[0][..., 0] = torch.where(products < 0, 4.0, 1.0)
    batch.write()
    if case == "wrong-sketches":  # each is of other keys
        pages = batch.table[0, :-1].long()
        batch.cache.summaries[pages[:-1]] = batch.cache.summaries[pages[:-1].roll(7)]

    errors = relative_errors_of_the_sums(batch, **options)
    standard_error = errors.std(0) / TRIALS**0.5
    assert (errors.mean(0).abs() < 4 * standard_error).all()
    assert standard_error.max() < 0.025, "or a bias could hide in the noise"
    assert errors.std(0).max() > 0.01, "or nothing was left to chance"


def error_of(batch):
    exact = batch.expected()
    return ((batch.run() - exact).norm() / exact.norm()).item()


def test_the_error_falls_as_the_budget_grows(quick):
    batch, errors = Batch(quick, [(1, 20000 + 100 * n) for n in range(4)], sparse=SMALL), []
    for batch.sparse in SMALL, SparseConfig(exact_below=0), SparseConfig(6144, exact_below=0):
        errors.append(error_of(batch))
    assert errors[0] > 2 * errors[1] > 4 * errors[2] > 0


def test_true_sketches_err_less_than_wrong_ones(quick):
    batch = Batch(quick, [(1, 8192)] * 4, sparse=SMALL)
    true, pages = error_of(batch), batch.table[:, :-1].flatten().long()
    batch.cache.summaries[pages] = batch.cache.summaries[pages.roll(7)]
    assert error_of(batch) > 3 * true


@pytest.mark.parametrize("option", [None, "softcap", "sinks", "alibi"])
def test_the_correction_is_nearer_to_exact_than_dropping_is(quick, option):
    """Attention is diffuse, and the forced tokens' values are unlike the others', as a sink's."""
    batch = Batch(quick, [(1, 8000)], sparse=SMALL)
    options = per_head(quick, option) if option else {}
    if option == "alibi":  # or no unread token would have any mass
        options["alibi_slopes"] /= 1024
    batch.q /= 2
    batch.v[0][oracle_sparse.candidates(SMALL, 8000)] += 2
    batch.write()

    out, (drawn,) = check_sparse(batch, **options)
    exact, dropping = batch.expected(**options), batch.expected([drawn[None, :, 0] > 0], **options)
    assert (out - exact).norm() < 0.5 * (dropping - exact).norm()


def with_logits(path, logits, values):
    """A request at the default settings whose two heads of a group have those logits [2, context].

    The other KV head is the same, so that the kernels are those of other tests.
    """
    batch = Batch(path, [(1, len(values))], sparse=SparseConfig(exact_below=0))
    batch.q[0] = 8 * torch.eye(64, device=path.device)[[0, 1, 0, 1]]
    batch.k[0][..., :2] = logits.T[:, None].to(batch.q)
    batch.v[0][:] = values[:, None, None].to(batch.q)
    batch.write()
    return batch


def test_the_largest_of_large_logits_wins(quick):
    logits, values = torch.zeros(2, 32768), torch.ones(32768)
    logits[:, 20000:24096] = 28
    logits[:, 5000:5064], values[5000:5064] = 40, -1
    assert (with_logits(quick, logits, values).run() + 1).abs().max() < 0.01


def test_a_diffuse_head_takes_nothing_from_a_sharp_one(quick):
    logits, values = torch.zeros(2, 32768), torch.ones(32768)
    logits[0, 20000:24096] = 12
    logits[1, 5000:5064], values[5000:5064] = 9, -1
    out = with_logits(quick, logits, values).run()[0]
    assert (out[0::2] - 1).abs().max() < 0.01 and (out[1::2] + 0.88).abs().max() < 0.02


def test_a_sample_that_hits_a_needle_starves_no_other_token(quick):
    """The needle has half of the mass. As a typical sample, it would inflate the total."""
    logits, values = torch.zeros(2, 32768), torch.ones(32768)
    needle = oracle_sparse.sample_places(SparseConfig(), 32768)[100]
    logits[:, needle], values[needle] = 10.375, -1
    batch = with_logits(quick, logits, values)
    out, (drawn,) = run_decode(batch)
    assert (drawn > 0).sum(-1).min() > 1536 and (out - batch.expected()).abs().max() < 0.05


def test_heavy_tokens_that_the_sketch_underrates_are_read_though_most_are_not(quick):
    """A heavy token deserves a chance of 1 four times over. These seem 7 times lighter."""
    batch = Batch(quick, [(1, 32768)] * 4, sparse=SparseConfig(exact_below=0))
    batch.q *= 20 / batch.q.norm(dim=-1, keepdim=True)
    read = []
    for (_, decode, _), drawn in zip(decodes(batch), run_decode(batch)[1], strict=True):
        estimates = oracle_sparse.sketched_products(decode.q, decode.k)[0] / 8
        heavy = decode.logits.softmax(-1) > 4 / 1536
        read.append(drawn[:, 0][(heavy & (estimates < decode.logits - 2)).any(1)] > 0)
        assert (drawn > 0).float().mean() < 0.5
    read = torch.cat(read)
    assert len(read) > 100 and read.float().mean() > 0.98


def rope(x, position):
    """Rotate x [tokens, heads, dim] in pairs of channels."""
    half = x.shape[2] // 2
    frequency = 10000 ** -(torch.arange(half, device=x.device) / half)
    turn = torch.exp(1j * position[:, None, None] * frequency)
    rotated = torch.complex(x[..., :half].float(), x[..., half:].float()) * turn
    return torch.cat([rotated.real, rotated.imag], -1).to(x.dtype)


def biased_under_rope(k):
    """The rotation keeps a block's mean from taking the bias away."""
    k[..., :2] += 600
    return rope(k, torch.arange(len(k), device=k.device))


def wide_channels(k):
    k[..., [0, 1, 32, 33]] *= 400
    return k


@pytest.mark.parametrize("outlying", [biased_under_rope, wide_channels])
def test_no_needle_is_lost_that_the_sketch_underrates(path, outlying):
    """Each head seeks a key of its own, by channels that the outlying ones drown in the sketch."""
    context, heads = path.size(2000, 30000), path.size(8, 4)
    batch = Batch(path, [(1, context)], (heads, heads // 2), 64, sparse=SMALL)
    needles, kv_head = torch.linspace(100, context - 300, heads).long(), torch.arange(heads) // 2
    batch.k[0] = outlying(batch.k[0])
    batch.q[0] = 6 * batch.k[0][needles, kv_head]
    batch.q[..., [0, 1, 32, 33]] = 0
    batch.write()
    out, (drawn,) = run_decode(batch)
    assert (drawn[kv_head, 0, needles] == 1).all()
    torch.testing.assert_close(out[0], batch.v[0][needles, kv_head], atol=0.05, rtol=0)

    if not path.on_gpu:  # whose keys are other random numbers
        ((_, decode, _),) = decodes(batch)
        assert (decode.draws(margin=False)[kv_head, 0, needles] == 0).any()
