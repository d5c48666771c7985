"""At real sizes, no step of DSA's indexer or of MLA's prefill needs a kernel that warm-up lacks.

`Layer` warms up neither of those. The launches are compiled for AMD, and none of them runs.
"""

import pytest
import torch

from nsa_backend import IndexCache, LatentCache
from nsa_backend._serving import (
    BatchMetadata,
    Dsa,
    Expansion,
    Heads,
    make_score_mod,
    warm_up_expansion,
)
from nsa_backend._tools.harness.launches import recording
from nsa_kernels.common.gpus import KNOWN_GPUS
from support.emulator.compiler import compiled
from support.emulator.device import TARGETS

pytestmark = [pytest.mark.host, pytest.mark.compiles]
each_target = pytest.mark.parametrize(
    "arch", [TARGETS[0], pytest.param(TARGETS[1], marks=pytest.mark.sweep)]
)

TOKENS, PAGE, MAX_LEN, PAGES = 8192, 64, 163_840, 300_000  # either cache is over 2 GiB
PROMPTS = [
    [(65, 65)],
    [(65, MAX_LEN)],
    [(100, 100), (301, 5000)],
    [(TOKENS, TOKENS)],
    [(128, 1024)] * 16,
    [(67, 70)] * 17,
    [(4097, MAX_LEN), (80, 80)],
]
DECODES = [[(1, 1)], [(1, MAX_LEN)], [(1, 3000)] * 16, [(3, 3000)] * 257]


def tensor(*shape, dtype=torch.int32):
    return torch.empty(shape, dtype=dtype, device="meta")


def kernels_of(arch, function, *arguments):
    """The variant and the hash of each compiled kernel that the call launches."""
    with recording(KNOWN_GPUS[arch]) as launches:
        function(*arguments)
    return {(launch.key.variant, compiled(launch).hash) for launch in launches}


@each_target
def test_the_indexers_first_step_compiles_all(arch):
    def step(lengths):
        cache = IndexCache(tensor(PAGES, PAGE, 132, dtype=torch.uint8))
        queries, requests = [count for count, _ in lengths], len(lengths)
        tokens, table = sum(queries), tensor(requests, MAX_LEN // PAGE)
        keys, slots = tensor(tokens, 128, dtype=torch.bfloat16), tensor(tokens, dtype=torch.int64)
        Dsa.store_index_keys(cache, keys, slots)
        q = tensor(tokens, 64, 128, dtype=cache.dtype)
        batch = BatchMetadata(table, tensor(requests + 1), tensor(requests), max(queries))
        Dsa.select(tensor(tokens, 2048), q, tensor(tokens, 64, dtype=torch.float32), cache, batch)

    ready = kernels_of(arch, step, [(2, 2)] * 4)
    assert {variant for variant, _ in ready} == {"index_write", "index_score", "token_topk"}
    for lengths in PROMPTS + DECODES:
        assert kernels_of(arch, step, lengths) == ready, lengths


@each_target
@pytest.mark.parametrize("count", [16, 128])
def test_the_warm_up_of_mlas_prefill_compiles_all(arch, count):
    heads, dtype = Heads(count, 192, 128, 2), torch.bfloat16

    def project(latents):
        return latents.new_empty(len(latents), count * 256)

    def step(lengths):
        tokens = sum(queries for queries, _ in lengths)
        q, out = (tensor(tokens, count, dim, dtype=dtype) for dim in (192, 128))
        cache = LatentCache(tensor(PAGES, PAGE, 576, dtype=dtype))
        expansion = Expansion(tensor(len(lengths), MAX_LEN // PAGE), lengths, PAGE, heads)
        expansion.attend(out, q, cache, project, make_score_mod(0.07))

    page = LatentCache(tensor(1, PAGE, 576, dtype=dtype))
    ready = kernels_of(arch, warm_up_expansion, heads, TOKENS, page, project, dtype)
    assert "mla_prefill" in {variant for variant, _ in ready}
    for lengths in PROMPTS:
        assert kernels_of(arch, step, lengths) == ready, lengths
