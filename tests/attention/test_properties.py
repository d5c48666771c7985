"""Seeded random batches, layouts and options against the oracle. Unused cache holds NaN."""

import random

import pytest

from attention.test_features import fp8_batch, per_head
from methods.test_sparse import check_sparse
from nsa_backend import SparseConfig
from support import oracle
from support.batches import LAYOUTS, Batch

pytestmark = pytest.mark.slow_in_interpreter


def draw_batch(path, draw, lengths, **options):
    kv_heads, group = draw.choice([1, 2, 3]), draw.choice([1, 2, 4, 6])
    dim = draw.choice([32, 48, 64, 128])
    options |= {
        "heads": (kv_heads * group, kv_heads),
        "dim": dim,
        "v_dim": draw.choice([dim, dim, 32]),
        "layout": draw.choice(["allocate", *LAYOUTS]),
        "seed": draw.randrange(1000),
    }
    if flavour := draw.choice([None, None, None, "e4m3", "e5m2"]):
        batch = fp8_batch(path, flavour, lengths, **options)
    else:
        batch = Batch(path, lengths, **options)
    logits = {}
    for option in "softcap", "sinks", "alibi":
        if draw.random() < 0.3:
            logits |= per_head(path, option, kv_heads * group)
    return batch, logits


def draw_lengths(draw, longest):
    """Contexts cluster at the ends of tiles."""
    lengths = []
    for _ in range(draw.randint(1, 4)):
        context = max(
            1, draw.randrange(0, longest, 64) + draw.choice([-1, 0, 1, draw.randrange(64)])
        )
        lengths.append((min(context, draw.choice([1, 1, 2, 5, 9, 33, 70])), context))
    return lengths


@pytest.mark.parametrize("seed", range(16))
def test_exact(path, seed):
    draw = random.Random(seed)
    lengths = draw_lengths(draw, path.size(330, 6000))
    batch, options = draw_batch(path, draw, lengths, page=draw.choice([16, 48, 64, 128]))
    options["window"] = draw.choice([None, None, 1, 63, 64, 150])
    oracle.assert_close(batch.run(**options), batch.expected(**options))


@pytest.mark.parametrize("seed", range(8))
def test_sparse(path, seed):
    draw = random.Random(seed)
    config = SparseConfig(
        budget=draw.choice([320, 384]),
        sink=draw.choice([0, 1, 65]),
        local=draw.choice([1, 64, 65]),
        exact_below=draw.choice([0, 450]),
    )
    lengths = draw_lengths(draw, path.size(520, 9000))
    lengths.insert(draw.randint(0, len(lengths)), (draw.randint(1, 3), draw.randint(450, 700)))
    batch, options = draw_batch(path, draw, lengths, page=draw.choice([64, 128]), sparse=config)
    check_sparse(batch, **options)
