"""The lossless mode in a real server on the CPU: its output is transformers' own."""

import json
from contextlib import contextmanager

import pytest
import tokenizers
import torch
import transformers

from support import sampling
from support.mixed_load import PROBE
from support.models import (
    assert_greedy,
    checkpoint,
    complete,
    draftable,
    prompts,
    reference_logprobs,
)

pytestmark = [pytest.mark.engine, pytest.mark.host]

LIMIT = 640
WITH_TOKENIZER = ["--dtype=float32", "--max-num-batched-tokens=128", "--max-num-seqs=16"]
WITH_TOKENIZER += [f"--max-model-len={LIMIT}", "--kv-cache-memory-bytes=64M"]
ARGUMENTS = [*WITH_TOKENIZER, "--skip-tokenizer-init"]
LOSSLESS = {"sparse": "lossless", "drafts": 3, "budget": 256, "local": 2, "exact_below": 0}
BAD_DRAFTS = LOSSLESS | {"budget": 64, "sink": 0, "local": 1}


def counts(server):
    """The drafts that were verified, those that were accepted, and the queries that selected."""
    return torch.tensor([*server.draft_counts(), server.sparse_queries()])


@contextmanager
def drafting(server):
    """Drafts must select in the block, and some of them must be rejected, but not all."""
    before = counts(server)
    yield
    drafted, accepted, selected = counts(server) - before
    assert drafted > accepted > 0 and selected > 0


def save_tokenizer(folder):
    """Each token is one character: three special ones, and then ideographs."""
    characters = ["<pad>", "<s>", "</s>", *map(chr, range(0x4E00, 0x4E00 + 509))]
    vocabulary = {character: token for token, character in enumerate(characters)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>")
    wrapped.save_pretrained(folder)
    return characters


def test_greedy_output_with_mixed_windows_and_the_requests_options(serve, tmp_path):
    windows = {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 40}
    model = draftable(tmp_path, "ministral", **windows)
    characters = save_tokenizer(tmp_path)
    server = serve(tmp_path, *WITH_TOKENIZER, settings=LOSSLESS)

    with drafting(server):  # the first drafts while the others' prompts are computed, in chunks
        completions = complete(server, prompts(500, 440, 5), 24)
    assert_greedy(model, completions)
    first = completions[0]

    def choice(**options):
        body = {"prompt": first.prompt, "max_tokens": 24, "temperature": 0, **options}
        return server.post("/v1/completions", body)["choices"][0]

    text = [characters[token] for token in first.tokens]
    stop = "".join(text[18:20])
    with drafting(server):
        stopped = choice(stop=stop, ignore_eos=True, skip_special_tokens=False)
    assert stopped["text"] == "".join(text).partition(stop)[0] and stopped["stop_reason"] == stop

    grammar = {"regex": f"[{characters[3]}-{characters[399]}]{{40}}"}
    with drafting(server):
        tokens = choice(structured_outputs=grammar, return_token_ids=True)["token_ids"]
    free = reference_logprobs(model, first._replace(tokens=tokens))
    assert tokens == (3 + free[:, 3:400].argmax(-1)).tolist() != free.argmax(-1).tolist()

    with drafting(server):  # the last rounds have no room for all their drafts
        assert_greedy(model, complete(server, prompts(LIMIT - 14, LIMIT - 13), 13))
        assert_greedy(model, complete(server, prompts(LIMIT - 15), 15))


def test_only_verified_keys_reach_the_prefix_cache_and_preemption_loses_none(serve, tmp_path):
    """This server also schedules synchronously, and ends a warm-up as one on a GPU does."""
    model = draftable(tmp_path, "qwen3")
    arguments = "--block-size=64", "--num-gpu-blocks-override=15", "--no-async-scheduling"
    server = serve(tmp_path, *ARGUMENTS, *arguments, PROBE, settings=LOSSLESS)
    with drafting(server):
        (first,) = complete(server, prompts(490), 26)
    server.post("/collective_rpc", {"method": "end_warm_up"})
    # The page that ends at 512 was filled by rounds of drafts.
    assert_greedy(model, [first, *complete(server, [first.prompt + first.tokens], 4)])
    assert server.metric("vllm:prefix_cache_hits_total") == 512

    with drafting(server):  # each has seven pages at first, and only one can have an eighth
        assert_greedy(model, complete(server, prompts(425, 435, seed=1), 36))
    assert server.metric("vllm:num_preemptions_total") > 0


def test_tensor_parallelism_on_an_fp8_cache(serve, tmp_path):
    model = draftable(tmp_path, "qwen3")
    arguments = "--tensor-parallel-size=2", "--kv-cache-dtype=fp8"
    server = serve(tmp_path, *ARGUMENTS, *arguments, settings=LOSSLESS)
    with drafting(server):
        completions = complete(server, prompts(440, 5), 20)

    def attention(module, q, k, v, mask, scaling, **_):
        k, v = (x.to(torch.float8_e4m3fn).float() for x in (k, v))
        options = dict(is_causal=True, scale=scaling, enable_gqa=True)
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, **options)
        return out.transpose(1, 2), None

    transformers.AttentionInterface.register("rounded_cache", attention)
    model.config._attn_implementation = "rounded_cache"
    assert_greedy(model, completions, tolerance=1e-2)  # a few values round the other way


def test_sampled_output_has_the_exact_distribution(serve, tmp_path):
    """It does not have it when verification is skipped."""
    model = checkpoint(tmp_path, "qwen3")
    server = serve(tmp_path, *ARGUMENTS, PROBE, settings=BAD_DRAFTS)
    options = dict(temperature=0.3, top_p=0.9, frequency_penalty=0.5, presence_penalty=0.5)
    (document,) = prompts(580)

    def chi_squared():
        completions = complete(server, [document], 32, n=12, seed=1, **options)
        for completion in completions:
            own = reference_logprobs(model, completion)[range(32), completion.tokens]
            torch.testing.assert_close(torch.tensor(completion.logprobs), own, atol=1e-3, rtol=0)
        return sampling.chi_squared(model, completions, **options)

    with drafting(server):
        assert chi_squared() < sampling.CHI_SQUARED_LIMIT
    server.post("/collective_rpc", {"method": "accept_every_draft"})
    assert chi_squared() > sampling.CHI_SQUARED_LIMIT


def test_short_contexts_and_bad_drafts_get_plain_steps(serve, tmp_path):
    """This model's drafts are mostly rejected."""
    model = checkpoint(tmp_path, "qwen3")
    settings = json.dumps(BAD_DRAFTS | {"exact_below": 400})
    server = serve(tmp_path, *ARGUMENTS, env={"NSA_ROCM": settings}, example="lossless.sh")
    assert_greedy(model, complete(server, prompts(380), 12))
    assert not counts(server).any()
    assert_greedy(model, complete(server, prompts(580), 48))
    drafted, accepted, _ = counts(server)
    assert 0 < drafted <= 6 * LOSSLESS["drafts"] and accepted < drafted / 4
