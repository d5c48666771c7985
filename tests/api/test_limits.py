"""Every integer that a caller gives is right up to a stated limit, and refused past it."""

import pytest
import torch

from conftest import TORCH
from nsa_backend import NSAConfig, SparseConfig
from nsa_backend._methods.infllm import InfLLMConfig
from support import oracle
from support.batches import Batch

LONGEST, INT32 = 2**24, 2**31 - 1
LENGTHS = [(1, 70), (3, 20)]


@pytest.mark.parametrize(
    ("kind", "name", "limit"),
    [
        *((SparseConfig, name, LONGEST) for name in ("budget", "prefill_budget", "sink", "local")),
        (SparseConfig, "exact_below", INT32),
        (NSAConfig, "window", LONGEST),
        (NSAConfig, "block_count", 128),
        (InfLLMConfig, "topk", LONGEST // 64),
        (InfLLMConfig, "window_size", LONGEST),
        (InfLLMConfig, "dense_len", INT32),
    ],
)
def test_a_config_refuses_a_size_past_its_limit(kind, name, limit):
    assert getattr(kind(**{name: limit}), name) == limit
    for size in limit + 64, 2**31, 10**30:
        with pytest.raises(ValueError, match=f"^{name} must be"):
            kind(**{name: size})


@pytest.mark.parametrize("name", ["budget", "prefill_budget", "sink", "local"])
def test_the_largest_sizes_keep_every_key(name):
    Batch(TORCH, LENGTHS, (2, 1), 32, sparse=SparseConfig(prefill=True, **{name: LONGEST})).check()


def test_the_largest_sizes_give_the_kernels_numbers_that_int32_holds():
    config = SparseConfig(sink=LONGEST, local=LONGEST, exact_below=INT32, prefill=True)
    decode, prefill = config._decode_rule, config._prefill_rule
    assert max(*decode, *prefill) <= INT32
    assert max(decode.budget, prefill.budget) + LONGEST <= INT32


def test_the_largest_exact_below_keeps_every_key(path):
    Batch(path, LENGTHS, (2, 1), 32, sparse=SparseConfig(exact_below=INT32)).check()


@pytest.mark.parametrize("name", ["window", "max_query_len"])
def test_the_largest_option_of_a_call(path, name):
    batch = Batch(path, LENGTHS, (2, 1), 32)
    oracle.assert_close(batch.run(**{name: INT32}), batch.expected())
    with pytest.raises(ValueError, match=rf"{name} must be an integer from . to 2\*\*31 - 1"):
        batch.run(**{name: INT32 + 1})


def test_the_largest_max_query_len_with_requests_that_are_generating(path):
    batch = Batch(path, LENGTHS, (2, 1), 32, sparse=SparseConfig())
    generating = torch.ones(2, dtype=torch.bool, device=path.device)
    oracle.assert_close(batch.run(max_query_len=INT32, generating=generating), batch.expected())
