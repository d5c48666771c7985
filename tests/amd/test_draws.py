"""Random layers compile for every target and fit its shared memory, or are refused by name.

`DRAWS=200 ./run test tests/test_draws.py` tries that many.
"""

import os
from functools import partial

import pytest

from nsa_backend._tools.harness import offline
from nsa_backend._tools.harness.layers import ServedLayer, serving_launches
from nsa_kernels.common.gpus import KNOWN_GPUS
from support.draws import causes_for_refusal, draw, problems

pytestmark = pytest.mark.compiles

SEEDS = range(int(os.environ.get("DRAWS", 4)))
each_target = pytest.mark.parametrize("arch", KNOWN_GPUS)


def check(arch, seeds):
    """Gives the number of kernels that were compiled."""
    results = dict(zip(seeds, offline.in_workers(partial(problems, arch), seeds), strict=True))
    gpu = KNOWN_GPUS[arch]
    assert {draw(seed, gpu): found for seed, (_, found) in results.items() if found} == {}
    return sum(count for count, _ in results.values())


@each_target
def test_a_draw_compiles_and_fits(arch):
    assert check(arch, SEEDS) >= 2 * len(SEEDS)


@each_target
def test_a_draw_past_a_limit_is_refused_by_name(arch):
    gpu = KNOWN_GPUS[arch]
    causes = {seed: causes_for_refusal(draw(seed, gpu), gpu) for seed in range(400)}
    assert len({words for some in causes.values() for words in some}) == 6
    assert check(arch, [seed for seed, some in causes.items() if some]) == 0


def most_shared_memory(arch, dim):
    encoder = ServedLayer(3, 1, (dim, dim), cached=False, causal=False, window=257)
    launches = serving_launches(KNOWN_GPUS[arch], encoder)
    return max(offline.compile_launch(launch).metadata.shared for launch in launches)


@each_target
def test_an_encoder_with_wide_heads_fits(arch):
    """EmbeddingGemma's layers. With no block table to wait for, Triton buffers more tiles."""
    (most,) = offline.in_workers(partial(most_shared_memory, arch), [256])
    assert most <= KNOWN_GPUS[arch].shared_bytes
