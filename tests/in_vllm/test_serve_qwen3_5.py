"""Qwen3.5, a hybrid with images and an MTP head, in a real server."""

import json

import pytest
import torch

from nsa_backend import SparseConfig
from support import qwen3_5
from support.families import IN_VLLM, SELECTION, SETTINGS, serve_in_float32
from support.images import ask, random_image
from support.models import assert_greedy, complete, make_sparse, prompts, reference_logprobs
from support.shipped import MTP

ARGUMENTS = [*IN_VLLM, "--enable-prefix-caching", "--chat-template-content-format=openai"]
ARGUMENTS += ['--limit-mm-per-prompt={"image": 1, "video": 0}']
LONG = 3 * 128 + 1  # its last token is alone in its chunk, whether computed or found in the cache


def cached_tokens(server):
    return server.metric("vllm:prefix_cache_hits_total")


def assert_sees_an_image(server, model, folder):
    """It lies across the end of a chunk, and M-RoPE numbers its rows and columns apart."""
    image, processor = random_image(192, 128), qwen3_5.save_processor(folder)
    before, after = 5 * "Look at this picture. ", "Well?"
    completion = ask(server, before, image, after)
    inputs = processor(images=image, text=before + qwen3_5.IMAGE + after, return_tensors="pt")
    assert completion.prompt == inputs.input_ids[0].tolist()
    assert_greedy(
        model,
        [completion],
        pixel_values=inputs.pixel_values,
        image_grid_thw=inputs.image_grid_thw,
        mm_token_type_ids=torch.nn.functional.pad(inputs.mm_token_type_ids, (0, 3)),
    )


def test_an_image_prefix_caching_and_sparse_decode(serve, tmp_path):
    """The short requests stay under the budget, so they are exact."""
    model = qwen3_5.checkpoint(tmp_path)
    server = serve_in_float32(serve, tmp_path, *ARGUMENTS, settings=SETTINGS)
    assert_sees_an_image(server, model, tmp_path)
    assert_greedy(model, complete(server, prompts(200, 5), 4))
    assert cached_tokens(server) == 0

    computed = complete(server, prompts(LONG, seed=1), 4)
    cached = complete(server, prompts(LONG, seed=1), 4)
    assert cached_tokens(server) == LONG - 1
    assert server.sparse_queries() == 2 * 3, "a prompt's last token must not select"
    make_sparse(model, SparseConfig(**SELECTION), LONG)
    assert_greedy(model, computed + cached)


def assert_some_drafts_were_accepted(server):
    drafted = server.metric("vllm:spec_decode_num_draft_tokens_total")
    assert 0 < server.metric("vllm:spec_decode_num_accepted_tokens_total") < drafted


@pytest.mark.parametrize("sparse", ["off", "decode", "lossless"])
def test_greedy_output_is_that_without_the_mtp_head(serve, tmp_path, sparse):
    """The model selects under "decode", and the head under "lossless"."""
    model, settings = qwen3_5.checkpoint(tmp_path), SETTINGS | {"sparse": sparse, "exact_layers": 0}
    head = "--speculative-config", json.dumps(MTP)
    arguments = *ARGUMENTS, *head, "--skip-tokenizer-init", "--language-model-only"
    server = serve_in_float32(serve, tmp_path, *arguments, settings=settings)
    short, long = complete(server, prompts(60, LONG), 10)
    assert_some_drafts_were_accepted(server)
    assert_greedy(model, [short])
    if sparse != "off":
        assert server.sparse_queries() >= 9  # rejected drafts count too
    if sparse == "decode":
        make_sparse(model, SparseConfig(**SELECTION), LONG)
    assert_greedy(model, [long])


@pytest.mark.gpu
@pytest.mark.parametrize("sparse", ["decode", "lossless"])
def test_the_classes_that_vllm_has_for_gpus(serve, tmp_path, sparse):
    """They take only 16 bits, so a token may lose to the best one by rounding."""
    model = qwen3_5.checkpoint(tmp_path).half().float()
    arguments = *ARGUMENTS, "--speculative-config", json.dumps(MTP), "--dtype=float16"
    arguments += "--skip-tokenizer-init", "--language-model-only"
    selection = SELECTION | {"budget": 64}  # so that selecting changes far more than rounding does
    server = serve(tmp_path, *arguments, settings={"sparse": sparse, "exact_layers": 0} | selection)
    short, long = complete(server, prompts(60, LONG), 24)
    (cached,) = complete(server, [long.prompt], 24)
    assert cached_tokens(server) > 0 and server.sparse_queries() > 0
    assert_some_drafts_were_accepted(server)

    def errors(completion):
        truth = reference_logprobs(model, completion)
        own = truth[range(24), completion.tokens]
        return (own - torch.tensor(completion.logprobs)).abs(), truth.max(-1).values - own

    for completion in [short] if sparse == "decode" else [short, long, cached]:
        error, shortfall = errors(completion)
        assert error.max() < 0.02 and shortfall.max() < 0.02
    if sparse == "decode":  # a near-tie may go either way, so single steps can differ
        from_exact = [errors(each)[0].median() for each in (long, cached)]
        make_sparse(model, SparseConfig(**selection), LONG)
        assert max(errors(each)[0].median() for each in (long, cached)) < min(from_exact) / 3
