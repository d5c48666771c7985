"""MLA's prefill, in passes over a context's expanded latents, against float64."""

import pytest
import torch

from attention.test_features import fp8_dtype
from nsa_backend._serving import Expansion, Heads, expansion
from nsa_kernels.common.score_mod import ScoreMod
from support import oracle
from support.batches import poisoned
from support.latents import SCALE, LatentBatch

HEADS, RANK, DIM = 2, 64, 128


@pytest.mark.parametrize(("pass_tokens", "passes"), [(64, 10), (192, 4), (1024, 1)])
@pytest.mark.parametrize("in_fp8", [False, True], ids=["16-bit", "fp8"])
def test_any_cut_into_passes(path, monkeypatch, pass_tokens, passes, in_fp8):
    lengths, fp8 = [(5, 5), (30, 70), (70, 330), (9, 60)], in_fp8 and fp8_dtype(path, "e4m3")
    batch = LatentBatch(path, lengths, rank=RANK, page=16, fp8=fp8)
    heads = Heads(HEADS, DIM + 64, DIM, path.dtype.itemsize)
    monkeypatch.setattr(
        expansion, "EXPANDED_BYTES", pass_tokens * HEADS * 512 * heads.element_bytes
    )
    weight, seen = batch.draw(RANK, HEADS * 2 * DIM) / 8, []

    def project(latents):
        seen.append(len(latents))
        assert latents.isfinite().all()
        return (latents.double() @ weight.double()).to(path.dtype)

    q = 2 * batch.draw(len(batch.q), HEADS, heads.key_dim)
    out = poisoned((len(q), HEADS, DIM), path.dtype, path.device)
    score_mod = ScoreMod(SCALE, None, None, None)
    Expansion(batch.table, lengths, 16, heads).attend(
        out, q, batch.latent_cache, project, score_mod
    )
    assert len(seen) == passes and max(seen) <= max(pass_tokens, 128)

    for request, rows in enumerate(batch.k):
        tokens = slice(*batch.starts[request : request + 2])
        k, v = project(rows[:, 0, :RANK]).view(-1, HEADS, 2 * DIM).chunk(2, dim=-1)
        k = torch.cat([k, rows[..., RANK:].expand(-1, HEADS, -1)], dim=-1)
        oracle.assert_close(out[tokens], oracle.attention(q[tokens], k, v, SCALE))
