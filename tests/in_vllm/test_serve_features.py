"""Models and engine features in a real server on the CPU, with tiny seeded checkpoints."""

import json
from importlib.metadata import version

import pytest
import torch
import transformers

from conftest import SPAWN
from nsa_backend import SparseConfig
from nsa_backend._tools.engines.server import ServerError
from support.families import SELECTION
from support.models import assert_greedy, checkpoint, complete, make_sparse, prompts

pytestmark = [pytest.mark.engine, pytest.mark.host]

ARGUMENTS = ["--dtype=float32", "--skip-tokenizer-init", "--max-num-batched-tokens=128"]
ARGUMENTS += ["--max-model-len=640", "--kv-cache-memory-bytes=64M"]
SPARSE = {"sparse": "decode", "exact_layers": 0, **SELECTION}
NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_max": 2,
    "prompt_lookup_min": 1,
}
SPECULATE = ["--speculative-config", json.dumps(NGRAM)]
MIXED_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 40}

MODELS = {
    "gemma2": {
        **MIXED_WINDOWS,
        "attn_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 32,
        "tie_word_embeddings": True,
    },
    "granite_swa": MIXED_WINDOWS,  # with attention sinks
    "bloom": {"tie_word_embeddings": True, "n_head": 4, "n_layer": 2},
}


def assert_one_layer_selected(stats, queries):
    """That many queries selected in one layer, with both KV heads."""
    counts = {"sparse_queries": queries, "eligible_queries": queries, "sparse_heads": 2 * queries}
    counts |= {"sparse_layers": 1, "sharing_queries": 0}
    assert stats.items() >= counts.items()
    assert 0 <= stats["decode_skipped_keys"] < stats["decode_keys"]


@pytest.mark.parametrize("kind", MODELS)
def test_models_match_transformers(serve, tmp_path, kind):
    model = checkpoint(tmp_path, kind, **MODELS[kind])
    server = serve(tmp_path, *ARGUMENTS)
    assert_greedy(model, complete(server, prompts(200, 5, 70), 6))


def sharing_caches(folder, *kinds):
    """A Gemma 4 whose last two layers read the caches of the first two."""
    layers = dict(num_hidden_layers=4, num_kv_shared_layers=2, global_head_dim=128)
    layers |= MIXED_WINDOWS | {"layer_types": [f"{kind}_attention" for kind in kinds]}
    inputs = dict(vocab_size_per_layer_input=512, hidden_size_per_layer_input=16)
    model = checkpoint(folder, "gemma4_text", tie_word_embeddings=True, **layers, **inputs)
    for layer in model.model.layers:  # with no scale on its logits, noise would draw every token
        layer.self_attn.q_norm.weight.data /= 4
    model.save_pretrained(folder)
    return model


def test_an_exact_layer_never_attends_through_one_that_selects(serve, tmp_path):
    if version("vllm").startswith("0.35"):
        pytest.skip("in this release each layer attends for itself")
    sharing_caches(tmp_path, "sliding", "full", "sliding", "full")
    settings = SPARSE | {"exact_layers": 2}
    with pytest.raises(ServerError, match=r"layers\.1\..* keeps exact, through .*layers\.3\."):
        serve(tmp_path, *ARGUMENTS, "--kv-sharing-fast-prefill", settings=settings)


@pytest.mark.parametrize("arguments", [[], ["--kv-sharing-fast-prefill"]], ids=["plain", "fast"])
def test_a_layer_selects_from_a_cache_that_it_shares(serve, tmp_path, arguments):
    """The layers that own the caches are exact.

    One long request generates while the other's prompt is computed, in chunks.
    """
    model = sharing_caches(tmp_path, "full", "sliding", "sliding", "full")
    server = serve(tmp_path, *ARGUMENTS, *arguments, settings=SPARSE | {"exact_layers": 2})
    assert_greedy(model, complete(server, prompts(200, 5), 6))
    selecting = complete(server, prompts(440, 440), 6)
    assert server.sparse_queries() == 2 * 5
    make_sparse(model, SparseConfig(**SELECTION), 440, layers=[3])
    assert_greedy(model, selecting)


def test_mixed_windows_with_sparse_decode(serve, tmp_path):
    """Only the global layer selects, and a budget that covers the context changes nothing."""
    model = checkpoint(tmp_path, "gemma2", **MODELS["gemma2"])
    server = serve(tmp_path, *ARGUMENTS, settings=SPARSE)
    assert_greedy(model, complete(server, prompts(200, 5), 6))
    complete(server, prompts(300), 4)
    (stats,) = server.post("/collective_rpc", {"method": "nsa_rocm_stats"})["results"]
    assert_one_layer_selected(stats, 3)


def test_chunked_layers_are_exact_and_global_ones_select(serve, tmp_path):
    """Llama 4. The context within a chunk is long enough to select, if chunked layers did."""
    layers = dict(no_rope_layers=[1, 0], attention_chunk_size=448, intermediate_size_mlp=256)
    dense = dict(moe_layers=[], interleave_moe_layer_step=0)
    model = checkpoint(tmp_path, "llama4_text", **layers, **dense)
    server = serve(tmp_path, *ARGUMENTS, settings=SPARSE)
    selecting = complete(server, prompts(445, 445), 6)  # into the second chunk
    (stats,) = server.post("/collective_rpc", {"method": "nsa_rocm_stats"})["results"]
    assert_one_layer_selected(stats, 2 * 5)
    make_sparse(model, SparseConfig(**SELECTION), 445, layers=[1])
    assert_greedy(model, selecting)


def test_a_prefix_lm_is_exact_or_refused_at_start_up(serve, tmp_path):
    shape = dict(num_key_value_heads=4, H_cycles=1, L_cycles=1)
    model = checkpoint(tmp_path, "hrm_text", **shape)
    arguments = *ARGUMENTS, "--max-model-len=128"
    with pytest.raises(ServerError, match=r'as in a prefix LM, .* set "sparse": "off"'):
        serve(tmp_path, *arguments, settings=SPARSE | {"budget": 64, "sink": 0, "local": 1})
    completions = complete(serve(tmp_path, *arguments), prompts(70), 4)
    assert_greedy(model, completions, token_type_ids=torch.tensor([70 * [1] + 3 * [0]]))


@pytest.mark.parametrize(
    ("arguments", "env"),
    [
        (SPECULATE, {"VLLM_KV_CACHE_LAYOUT": "BLHNC"}),
        (["--tensor-parallel-size=2"], SPAWN),
        (["--pipeline-parallel-size=2"], {}),
    ],
    ids=["speculation", "tensor-parallel", "pipeline-parallel"],
)
def test_exact_and_sparse_output_is_that_of_a_plain_run(serve, tmp_path, arguments, env):
    """The plain runs are the oracle's. The short prompt stays under the budget, so it is exact.

    Tensor-parallel workers are spawned, as by default, so each must find the backend for itself.
    """
    model = checkpoint(tmp_path, "qwen3")
    server = serve(tmp_path, *ARGUMENTS, *arguments, settings=SPARSE, env=env)
    short, long = complete(server, prompts(200, 440), 16)
    assert server.sparse_queries() >= 15
    if arguments is SPECULATE:
        assert_drafts_were_rejected(server)
    assert_greedy(model, [short])
    make_sparse(model, SparseConfig(**SELECTION), len(long.prompt))
    assert_greedy(model, [long])


def assert_drafts_were_rejected(server):
    drafted = server.metric("vllm:spec_decode_num_draft_tokens_total")
    assert drafted > server.metric("vllm:spec_decode_num_accepted_tokens_total")


def test_exact_speculation_under_preemption(serve, tmp_path):
    """Three requests fit at first, and outgrow the cache as they generate."""
    model = checkpoint(tmp_path, "qwen3")
    small_cache = ["--block-size=16", "--num-gpu-blocks-override=14", "--max-model-len=128"]
    env = {"VLLM_KV_CACHE_LAYOUT": "LHBNC"}
    server = serve(tmp_path, *ARGUMENTS, *SPECULATE, *small_cache, env=env)
    assert_greedy(model, complete(server, prompts(56, 55, 54), 32))
    assert server.metric("vllm:num_preemptions_total") > 0
    assert_drafts_were_rejected(server)


def test_exact_tensor_parallel(serve, tmp_path):
    """The example's fp8 is turned off, since transformers does not round its cache."""
    model = checkpoint(tmp_path, "qwen3")
    server = serve(tmp_path, *ARGUMENTS, "--kv-cache-dtype=auto", example="fp8_tensor_parallel.sh")
    assert len(server.post("/collective_rpc", {"method": "nsa_rocm_stats"})["results"]) == 2
    assert_greedy(model, complete(server, prompts(200, 5), 6))


def test_an_encoder_matches_transformers(serve):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(name)
    server = serve(name, "--dtype=float32")
    batch = prompts(90, 4, 33)
    answers = server.post("/v1/embeddings", {"input": batch})["data"]
    for prompt, answer in zip(batch, answers, strict=True):
        expected = model(torch.tensor([prompt])).last_hidden_state[0].mean(0).detach()
        torch.testing.assert_close(
            torch.tensor(answer["embedding"]), expected / expected.norm(), atol=1e-4, rtol=0
        )
