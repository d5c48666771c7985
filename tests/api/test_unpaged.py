"""`nsa_forward` and `selection_attention`, against the float64 oracle."""

import pytest
import torch

from conftest import GPU_PATHS, TORCH
from methods.test_trained import NSA, expected_output, gates_for
from nsa_backend import NSAConfig, PagedKVCache, nsa_forward, selection_attention
from nsa_backend._core.batch import MAX_CONTEXT
from support import oracle, oracle_trained
from support.batches import Batch


def stacked(batch):
    return batch.q.unflatten(0, (len(batch.k), -1)), torch.stack(batch.k), torch.stack(batch.v)


def forward(batch, gates):
    gates = gates.unflatten(0, (len(batch.k), -1)).unbind(3)
    return nsa_forward(*stacked(batch), *gates, batch.sparse).flatten(0, 1)


@pytest.mark.parametrize(("queries", "keys"), [(100, 100), (7, 203), (1, 129)])
@pytest.mark.slow_in_interpreter
def test_nsa_forward(path, queries, keys):
    batch = Batch(path, [(queries, keys)] * 2, (2, 1), 48, 32, sparse=NSA, runs=True)
    gates = gates_for(batch)
    oracle.assert_close(forward(batch, gates), expected_output(batch, gates))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1024, 1024, 32, 4, 64, 32, 8, 128),
        (2, 4096, 4096, 64, 8, 128, 64, 16, 512),
        (1, 64, 65536, 128, 8, 128, 64, 16, 512),
        (1, 1, 8192, 128, 8, 128, 64, 16, 512),
    ],
    ids=str,
)
@pytest.mark.slow_in_interpreter
def test_nsa_forward_at_real_sizes(sizes):
    requests, queries, keys, heads, kv_heads, dim, *config = sizes
    lengths = [(queries, keys)] * requests
    batch = Batch(GPU_PATHS[1], lengths, (heads, kv_heads), dim, sparse=NSAConfig(*config))
    batch.q /= 2  # to a standard normal
    gates = gates_for(batch)
    out, expected = forward(batch, gates).double(), expected_output(batch, gates)
    torch.testing.assert_close(out, expected, atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize(
    ("block", "queries", "heads"), [(16, 37, (4, 2)), (32, 1, (16, 1)), (64, 9, (16, 1))]
)
def test_selection_attention(path, block, queries, heads):
    """Among the indices are repeats, future blocks, padding and numbers far out of range."""
    keys = path.size(5, 700) * block + 3
    q, k, v = stacked(Batch(path, [(queries, keys)] * 2, heads, 64, 32))
    blocks = keys // block + 1
    indices = torch.randint(
        -1, blocks + 1, (2, queries, heads[1], 4), generator=torch.Generator().manual_seed(0)
    ).to(path.device)
    indices[0, 0], indices[1, 0, 0] = -1, torch.tensor([blocks - 1, 1 << 32, -(1 << 40), 1])
    out, lse = selection_attention(q, k, v, indices, block, scale=0.2)
    for n in range(2):
        kept = (indices[n, ..., None] == torch.arange(blocks, device=path.device)).any(2)
        expected = oracle_trained.selected(q[n], k[n], v[n], kept, block, scale=0.2)
        oracle.assert_close(out[n], expected[0])
        torch.testing.assert_close(lse[n], expected[1].float(), atol=1e-4, rtol=0)
    assert lse[0, 0].isneginf().all()


def test_a_list_padded_with_sentinels_is_the_list(path):
    q, k, v = stacked(Batch(path, [(3, 300)]))
    indices = torch.tensor([3, 0], dtype=torch.int32, device=path.device).expand(1, 3, 2, 2)
    padded = torch.nn.functional.pad(indices, (1, 2), value=-1)
    plain, with_padding = (selection_attention(q, k, v, x) for x in (indices, padded))
    assert torch.equal(plain[0], with_padding[0]) and torch.equal(plain[1], with_padding[1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.zeros(1, 9, 4, 64)}, "9 queries must be the last positions of the 8 keys"),
        ({"q": torch.zeros(2, 4, 64)}, r"q must be \[1, queries, heads, 64\]"),
        ({"q": torch.zeros(1, 0, 4, 64)}, "must not be empty"),
        ({"q": torch.zeros(1, 2, 3, 64)}, "3 heads are not a multiple"),
        ({"v": torch.zeros(1, 8, 2, 64).half()}, "v must be torch.float32"),
        ({"v": torch.zeros(1, 8, 2, 512)}, "heads of at most 256"),
        ({"k": torch.zeros(1, 8, 2, 64, requires_grad=True)}, "no backward pass"),
        ({"g_slc": torch.zeros(1, 2, 4, 1)}, r"g_slc must be \[1, 2, 4\]"),
        ({"scale": 0.0}, "scale must be positive"),
        ({"config": {"block_size": 64}}, "config must be an NSAConfig"),
    ],
)
def test_bad_input(change, message):
    arguments = dict(zip("qkv", stacked(Batch(TORCH, [(2, 8)])), strict=True), config=NSA)
    arguments |= dict.fromkeys(["g_cmp", "g_slc", "g_swa"], torch.ones(1, 2, 4))
    with pytest.raises((ValueError, TypeError), match=message):
        nsa_forward(**arguments | change)


@pytest.mark.parametrize(
    ("indices", "block", "message"),
    [
        (torch.zeros(1, 2, 4, 3).int(), 64, r"block_indices must be \[1, 2, 2, count\]"),
        (torch.zeros(1, 2, 2, 3), 64, "block_indices must be torch.int32 or torch.int64"),
        (torch.zeros(1, 2, 2, 3).int(), 48, "block_size must be 16, 32 or 64"),
    ],
)
def test_bad_indices(indices, block, message):
    with pytest.raises(ValueError, match=message):
        selection_attention(*stacked(Batch(TORCH, [(2, 8)])), indices, block)


def test_too_many_keys_are_refused_before_any_copy(monkeypatch):
    monkeypatch.setattr(PagedKVCache, "allocate", lambda *_, **__: pytest.fail("it made pages"))
    q, gate = torch.zeros(1, 1, 1, 32), torch.ones(1, 1, 1)
    k = q.expand(1, MAX_CONTEXT + 1, 1, 32)
    message = f"k has {MAX_CONTEXT + 1} keys; the limit is {MAX_CONTEXT}"
    with pytest.raises(ValueError, match=message):
        nsa_forward(q, k, k, gate, gate, gate, NSA)
    with pytest.raises(ValueError, match=message):
        selection_attention(q, k, k, torch.zeros(1, 1, 1, 1).int())
