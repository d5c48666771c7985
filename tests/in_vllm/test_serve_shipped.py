"""Today's families with their draft heads and prefix caching. On a GPU they run in graphs."""

import json
from itertools import product

import pytest
import torch

from conftest import HAS_GPU
from nsa_backend import SparseConfig
from support.families import IN_VLLM, SELECTION, SETTINGS, serve_in_float32
from support.models import complete, make_sparse, prompts, reference_logprobs
from support.shipped import SHIPPED
from support.ties import assert_greedy_but_for_ties

pytestmark = pytest.mark.sweep

ARGUMENTS = [*IN_VLLM, "--skip-tokenizer-init", "--language-model-only", "--enable-prefix-caching"]
LONG, NEW = 440, 8


def run(serve, folder, family, sparse, *arguments):
    """The model, and the completions of a short prompt, a long one, and that from the cache."""
    model, head = SHIPPED[family](folder)
    if head:
        arguments = *arguments, "--speculative-config", json.dumps(head)
    settings = SETTINGS | {"sparse": sparse, "exact_layers": 0 if sparse == "lossless" else 1}
    server = serve_in_float32(serve, folder, *ARGUMENTS, *arguments, settings=settings)
    batch = prompts(50, LONG)
    completions = complete(server, batch, NEW) + complete(server, batch[1:], NEW)
    assert server.metric("vllm:prefix_cache_hits_total") >= 256
    if head:
        assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > 0
    if sparse == "decode":
        assert server.sparse_queries() >= 2 * (NEW - 1)  # rejected drafts count too
    if sparse == "lossless":
        assert server.sparse_queries() > 0
    if HAS_GPU:
        assert "Capturing CUDA graphs" in server.log.read_text()
    return model, completions


@pytest.mark.parametrize(
    ("family", "sparse"), [*product(SHIPPED, ["off", "decode"]), ("minimax_m2", "lossless")]
)
def test_greedy_output_is_the_models_own(serve, tmp_path, family, sparse):
    """`test_serve_lossless_shipped` has the lossless mode beside each head."""
    model, completions = run(serve, tmp_path, family, sparse)
    if sparse == "decode":
        make_sparse(model, SparseConfig(**SELECTION), LONG, layers=[1])
    assert_greedy_but_for_ties(model, completions)


def error(model, completions):
    """The root mean square, over the logprobs of the server's own tokens."""
    errors = [
        reference_logprobs(model, each)[range(NEW), each.tokens] - torch.tensor(each.logprobs)
        for each in completions
    ]
    return torch.cat(errors).square().mean().sqrt()


@pytest.mark.parametrize("sparse", ["off", "decode"])
@pytest.mark.parametrize("family", SHIPPED)
def test_an_fp8_cache_only_rounds_keys_and_values(serve, tmp_path, family, sparse):
    """A value on the edge may round either way, so the bound is a part of what rounding changes."""
    model, completions = run(serve, tmp_path, family, sparse, "--kv-cache-dtype=fp8")
    selection = SparseConfig(**SELECTION), LONG, [1] if sparse == "decode" else []
    make_sparse(model, *selection)
    from_unrounded = error(model, completions)
    make_sparse(model, *selection, cache_dtype=torch.float8_e4m3fn)
    assert error(model, completions) < from_unrounded / 4
