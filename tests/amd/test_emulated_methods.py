"""Every method as gfx942 and gfx950 code, in the emulator, against the float64 oracles."""

from dataclasses import replace

import pytest
import torch

from attention.test_dequantize import check_every_number, copy_short_runs
from attention.test_features import expected_with, fp8_dtype, per_head
from attention.test_logit_range import shifted
from attention.test_prefixes import TWO_LEVELS, own_from, two_levels
from conftest import Path
from methods.test_dsa import check_packed
from methods.test_mla import check_expanded, sharing
from methods.test_sparse import SMALL, check_sparse
from methods.test_sparse_counters import ALL
from methods.test_sparse_prefill import SMALL as PROMPTS
from methods.test_sparse_prefill import check_prompts
from methods.test_trained import INFLLM, NSA, check_trained
from nsa_backend._core.layer_spec import LayerSpec
from nsa_backend._reference.dense import SketchPlan
from nsa_backend._triton.stage import Step
from nsa_backend._triton.stages import cascade, sparse_decode
from nsa_kernels.common.counters import COUNTERS
from nsa_kernels.common.score_mod import ScoreMod
from support import oracle
from support.batches import Batch, poisoned
from support.emulator.device import TARGETS, emulating, working_variants
from support.far import FarBatch
from support.given import check_given_blocks
from support.latents import DsaBatch, LatentBatch

MIXED = [(1, 900), (70, 70), (3, 130), (40, 330), (1, 1)]
"""A decode, a whole prompt, a verify step, a chunk over a prefix, and a first token."""

SPARSE_DECODE = {"summarise", "total", "sparse_decode"}

each_target = pytest.mark.parametrize(
    "target",
    [
        pytest.param(
            Path(arch, "cpu", torch.bfloat16),
            id=arch,
            marks=[] if arch == "gfx942" else [pytest.mark.sweep],
        )
        for arch in TARGETS
    ],
)
pytestmark = [each_target, pytest.mark.compiles]


@pytest.fixture
def runs(target):
    with emulating(target.name) as runs:
        yield runs


def fp8(target, flavour="e4m3"):
    return {"cache_dtype": fp8_dtype(target, flavour), "k_scale": 0.3, "v_scale": 0.02}


def run_step(batch, **options):
    """Run a step with options that only engines have, and without a warm-up's many compilations."""
    out = poisoned(batch.q.shape, batch.q.dtype, "cpu")
    logits = ScoreMod(batch.cache.head_dim**-0.5, None, None, None)
    batch.plan(**options).run(out, batch.q, batch.cache._view, logits)
    return out


def test_exact_on_either_side_of_2_gib_with_the_same_code(target, runs):
    Batch(target, MIXED, (8, 2), 128).check()
    assert working_variants(runs) == {"write", "prefix", "plan", "decode", "prefill", "merge"}
    near = {run.hash for run in runs}

    batch = FarBatch(target, MIXED, (8, 2), 128)
    offsets = batch.slots(0) // 64 * batch.cache.k.stride(0) * batch.cache.k.itemsize
    assert ((offsets > 2 << 30) & (offsets < 4 << 30)).any() and (offsets > 4 << 30).any()
    batch.check()
    assert {run.hash for run in runs} == near


@pytest.mark.parametrize("in_fp8", [False, True], ids=["plain", "fp8-and-options"])
def test_exact_on_a_tree_of_shared_prefixes(target, runs, in_fp8):
    options = {}
    for option in ("softcap", "alibi", "sinks") if in_fp8 else ():
        options |= per_head(target, option, heads=8)
    batch = two_levels(FarBatch(target, TWO_LEVELS, (8, 2), 128, **fp8(target) if in_fp8 else {}))
    batch.check(**options)
    assert working_variants(runs) >= {"prefix", "shared", "decode", "merge"}
    assert own_from(batch) == [1536, 512, 1536, 0, 512, 1536]


@pytest.mark.parametrize("shift", [-110, 90])
def test_exact_with_logits_that_need_a_running_maximum(target, runs, shift):
    """The loop starts with a fixed shift, and must fall back when the logits are extreme."""
    for keys in slice(None), slice(1, None):  # with and without a warning from the first key
        shifted(target, 70, shift, keys).check()
    assert working_variants(runs) >= {"prefill"}


def test_exact_in_packed_fp8_with_softcap_alibi_sinks_and_a_window(target, runs):
    options = {"window": 200}
    for option in "softcap", "alibi", "sinks":
        options |= per_head(target, option, heads=8)
    FarBatch(target, MIXED, (8, 2), 128, layout="packed", **fp8(target)).check(**options)
    assert working_variants(runs) >= {"write", "decode", "prefill"}


@pytest.mark.parametrize("flavour", ["e4m3", "e5m2"])
def test_prefill_that_widens_fp8_once(target, runs, flavour):
    Batch(target, [(70, 400)], (8, 2), 128, **fp8(target, flavour)).check()
    (prefill,) = (run for run in runs if run.launch.key.variant == "prefill")
    assert prefill.did_work and prefill.launch.arguments[3].dequantizes_once


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("flavour", ["e4m3", "e5m2"])
def test_the_copy_of_an_fp8_cache_is_exact(target, runs, monkeypatch, flavour, dtype):
    copy_short_runs(monkeypatch)
    check_every_number(replace(target, dtype=dtype), flavour)


def test_exact_on_a_copy_of_packed_fp8_with_softcap_alibi_and_sinks(target, runs, monkeypatch):
    copy_short_runs(monkeypatch)
    options = {}
    for option in "softcap", "alibi", "sinks":
        options |= per_head(target, option, heads=8)
    lengths = [(70, 70), (39, 130), (40, 330)]
    FarBatch(target, lengths, (8, 2), 128, layout="packed", **fp8(target)).check(**options)
    assert working_variants(runs) >= {"place", "dequantize", "widened", "prefill"}


def test_exact_in_fp16_with_an_image_span(target, runs):
    batch = Batch(replace(target, dtype=torch.float16), [(150, 170)], page=16, layout="LBNHC")
    spans = torch.full((150, 2), -1, dtype=torch.int32)
    spans[:80] = torch.tensor([10, 99])
    out = run_step(batch, window=16, spans=spans)

    def sees(_, query, key):
        image = (query >= 10) & (query <= 99) & (key >= 10) & (key <= 99)
        return image | ((key <= query) & (query - key < 16))

    oracle.assert_close(out, expected_with(batch, sees))
    assert working_variants(runs) >= {"prefill"}


def test_sparse_decode_with_a_head_that_draws_every_token(target, runs):
    """One query and a group of 4, so all four planes of the codes share an accumulator."""
    batch = FarBatch(target, [(1, 2900), (1, 200), (1, 700)], (8, 2), 128, sparse=SMALL)
    batch.k[2][:, 1, :2] *= 100  # two wide channels make the sketches useless
    batch.q[2, 4:, :2] = 0
    batch.write()
    _, (usual, noisy) = check_sparse(batch)
    assert (usual == 0).any() and (usual > 1).any()
    assert (noisy == 1).flatten(1).all(1).tolist() == [False, True]
    assert working_variants(runs) >= SPARSE_DECODE


def test_the_counters_are_those_of_the_pytorch_path(target, runs):
    """Rounding tips a few draws, and so may move a head's dropped mass to the next bucket."""
    config, lengths = replace(ALL, budget=1024), [(1, 2900), (1, 200), (1, 1100), (200, 700)]
    batch = Batch(target, lengths, (8, 2), 128, sparse=config)
    spec, rules = (
        LayerSpec.of(batch.q, batch.cache, None),
        (config._decode_rule, config._prefill_rule),
    )
    plans = batch.plan(), SketchPlan(batch.metadata(), spec, len(batch.q), *rules)
    ours, theirs = torch.zeros(2, len(COUNTERS), dtype=torch.int64)
    for plan, counters in zip(plans, (ours, theirs), strict=True):
        logits = ScoreMod(128**-0.5, None, None, None)
        plan.run(torch.empty_like(batch.q), batch.q, batch.cache._view, logits, counters)
    mass, skipped = map(COUNTERS.index, ("dropped_mass", "decode_skipped_keys"))
    assert theirs[skipped] > 1000 and abs(ours[skipped] - theirs[skipped]) <= 4
    ours[skipped] = theirs[skipped]
    assert ours[:mass].tolist() == theirs[:mass].tolist()
    histograms = (counters[mass:].view(2, -1) for counters in (ours, theirs))
    for found, expected, rows in zip(*histograms, (2 * 8, 72 * 8), strict=True):
        assert found[0].item() == pytest.approx(expected[0].item(), rel=0.02)
        assert found[1:].sum() == rows and (found - expected)[1:].abs().sum() <= 2 + rows // 64
    assert working_variants(runs) >= SPARSE_DECODE | {"merge", "prompt_draw"}


def test_sparse_decode_in_packed_fp8_with_softcap_alibi_and_sinks(target, runs):
    """With a group of 8, two planes share an accumulator."""
    options = {}
    for option in "softcap", "alibi", "sinks":
        options |= per_head(target, option, heads=8)
    batch = Batch(target, [(1, 1300)], (8, 1), 128, sparse=SMALL, layout="packed", **fp8(target))
    check_sparse(batch, **options)
    assert working_variants(runs) >= SPARSE_DECODE


def test_a_sparse_verify_step(target, runs, monkeypatch):
    """Its queries share a scan, of two rounds. The last request crosses the budget."""
    batch = FarBatch(target, [(4, 2370), (1, 200), (3, 386)], (8, 2), 128, sparse=SMALL)
    monkeypatch.setattr(sparse_decode, "ROUND_TOKENS", 2048)
    monkeypatch.setattr(Step, "items_to_fill", lambda *_: 1)
    check_sparse(batch)
    assert working_variants(runs) >= SPARSE_DECODE


def test_sparse_prefill(target, runs):
    lengths = [(278, 698), (1, 300), (259, 1100)]
    batch = FarBatch(target, lengths, (4, 1), 64, sparse=PROMPTS, runs=True)
    check_prompts(batch)
    drawing = {"prompt_total", "prompt_scan", "prompt_draw"}
    assert working_variants(runs) >= {"summarise", *drawing, "sparse_prefill", "prefill"}


def test_nsa(target, runs):
    lengths = [(1, 6500), (22, 340), (1, 1)]
    check_trained(FarBatch(target, lengths, (16, 1), 128, sparse=NSA, runs=True))
    assert working_variants(runs) >= {"pool", "compressed", "score", "choose", "window", "union"}


def test_infllm_in_e5m2(target, runs):
    lengths = [(1, 1500), (22, 340), (3, 450)]
    batch = Batch(target, lengths, (16, 1), 64, sparse=INFLLM, runs=True, **fp8(target, "e5m2"))
    check_trained(batch)
    assert working_variants(runs) >= {"pool", "normaliser", "score_pairs", "union"}


def test_given_blocks(target, runs):
    check_given_blocks(Batch(target, [(9, 323)] * 2, (16, 1), 64), block=32)
    assert working_variants(runs) >= {"unite", "union"}


@pytest.mark.parametrize("in_fp8", [False, True], ids=["bf16", "fp8"])
def test_mla(target, runs, in_fp8):
    dtype = in_fp8 and fp8_dtype(target, "e4m3")
    batch = LatentBatch(target, [(1, 700), (2, 70)], 16, 512, 64, fp8=dtype)
    batch.q[..., -1] = 2.0**20  # past float16, in which an fp8 cache is read
    for k in batch.k:
        k[..., -1] = 0
    batch.write()
    batch.check()
    assert working_variants(runs) >= {"mla", "merge"}


@pytest.mark.sweep
def test_mla_on_a_shared_prefix_and_expanded(target, runs, monkeypatch):
    monkeypatch.setattr(cascade, "_SPARED_PER_UNIT", 1)
    sharing(target, 512, heads=2).check()
    check_expanded(Batch(target, [(140, 400)], (1, 1), 192, 128))
    assert working_variants(runs) >= {"mla_shared", "mla_prefill"}


def test_dsa(target, runs):
    sizes = dict(heads=16, rank=512, index_heads=64, index_dim=128)
    DsaBatch(target, [(2, 500), (1, 20)], 48, **sizes).check()
    assert working_variants(runs) >= {"index_write", "index_score", "token_topk", "dsa"}


def test_dsa_in_the_packed_format(target, runs):
    check_packed(target)
    assert working_variants(runs) >= {"packed_write", "dsa"}
