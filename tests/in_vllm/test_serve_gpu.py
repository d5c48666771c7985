"""`vllm serve` on a GPU in its default mode, with torch.compile and graphs."""

import argparse
import inspect
import json
import os
import re
import subprocess
import sys
import time
from functools import partial
from importlib.metadata import entry_points
from unittest import mock

import pytest
import torch
import transformers

from nsa_backend import SparseConfig
from nsa_backend._cli import main
from nsa_backend._tools.text import encode, paragraphs
from support import deepseek, exact_requests, metrics
from support.examples import FOLDER as EXAMPLES
from support.families import assert_exact_and_sparse
from support.mixed_load import PROBE, PROBE_ENV, assert_withstands_load
from support.models import checkpoint, complete, draftable, make_sparse, prompts, reference_logprobs

pytestmark = [pytest.mark.engine, pytest.mark.gpu]

SHAPE = dict(hidden_size=512, intermediate_size=1024, num_attention_heads=8, head_dim=128)
SHAPE["max_position_embeddings"] = 40960
# A fixed cache size lets several servers share the GPU.
ARGUMENTS = ["--skip-tokenizer-init", "--max-num-seqs=16", "--max-num-batched-tokens=2048"]
ARGUMENTS += ["--kv-cache-memory-bytes=1G", "--gpu-memory-utilization=0.05"]
SELECTION = {"budget": 512, "exact_below": 0}
SPARSE = {"sparse": "decode", "exact_layers": 0, **SELECTION}
NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_max": 2,
    "prompt_lookup_min": 1,
}
PEER = "TRITON_ATTN" if torch.version.hip else "FLASH_ATTN"


def forced(server, batch, new_tokens=24):
    """Every server generates the same tokens, and reports the model's own logprobs for them."""
    return complete(server, batch, new_tokens, allowed_token_ids=[7])


def logprobs(completions):
    return torch.tensor([completion.logprobs for completion in completions])


def expected(model, completions):
    return torch.stack([reference_logprobs(model, completion)[:, 7] for completion in completions])


def distance(first, second):
    return (first - second).square().mean().sqrt().item()


def assert_within_rounding(ours, baseline, truth, most):
    """Rounding is how far the baseline itself lies from float32, which must be under `most`."""
    rounding = distance(baseline, truth)
    print(f"{rounding=:.5f} {distance(ours, baseline)=:.5f} {distance(ours, truth)=:.5f}")
    assert rounding < most
    assert distance(ours, baseline) < 1.5 * rounding
    assert distance(ours, truth) < 1.5 * rounding


@pytest.mark.parametrize(("kind", "dtype"), [("llama", torch.bfloat16), ("qwen3", torch.float16)])
def test_logprobs_are_the_peers_within_rounding(serve, tmp_path, kind, dtype):
    model = checkpoint(tmp_path, kind, dtype, **SHAPE).float().cuda()
    servers = [serve(tmp_path, *ARGUMENTS, backend=name, wait=False) for name in ("nsa_rocm", PEER)]
    batch = prompts(5000, 1, 300, 2049, 64)
    hit = [batch[0][:4500] + batch[2]]
    runs = [forced(server.__enter__(), batch) + forced(server, hit) for server in servers]
    assert servers[0].metric("vllm:prefix_cache_hits_total") >= 4096
    assert "Capturing CUDA graphs" in servers[0].log.read_text()

    ours, baseline, truth = logprobs(runs[0]), logprobs(runs[1]), expected(model, runs[0])
    assert_within_rounding(ours, baseline, truth, most=truth.std() / 10)


def prompt_logprobs(server, tokens):
    body = {"prompt": tokens, "max_tokens": 1, "prompt_logprobs": 0}
    entries = server.post("/v1/completions", body)["choices"][0]["prompt_logprobs"]
    pairs = zip(entries[1:], tokens[1:], strict=True)
    return torch.tensor([entry[str(token)]["logprob"] for entry, token in pairs])


def test_a_long_prompt_on_real_weights_and_tuned_configs(serve, tmp_path):
    """`SMOLLM3` may name a folder that holds the model."""
    name, table = os.environ.get("SMOLLM3", "HuggingFaceTB/SmolLM3-3B"), tmp_path / "tuned.json"
    for variant in "prefill", "decode":
        assert main(["tune", name, "--only", variant, "--output", str(table)]) == 0
    arguments = *ARGUMENTS, "--dtype=bfloat16", "--kv-cache-memory-bytes=6G"
    servers = [
        serve(name, *arguments, backend=backend, env={"NSA_ROCM_TUNING": str(table)}, wait=False)
        for backend in ("nsa_rocm", PEER)
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = encode(tokenizer, "".join(paragraphs()) + inspect.getsource(argparse))[:60000]
    assert len(prompt) == 60000

    (answer,) = complete(servers[0].__enter__(), [prompt], 64)
    print(repr(tokenizer.decode(prompt[-32:])), "->", repr(tokenizer.decode(answer.tokens)))
    assert "on the Triton kernels" in servers[0].log.read_text()

    # The prompt's last 2048 tokens and the answer, as prefill scores them.
    whole, count = prompt + answer.tokens, 2048 + len(answer.tokens)
    ours, baseline = (prompt_logprobs(server.__enter__(), whole)[-count:] for server in servers)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, use_kernels=False
    ).cuda()
    tokens = torch.tensor([whole], device="cuda")
    # With GQA in float32, PyTorch would hold every logit of a layer at once.
    grouping = "transformers.integrations.sdpa_attention.use_gqa_in_sdpa"
    with torch.no_grad(), mock.patch(grouping, return_value=False):
        logits = model(tokens[:, :-1], use_cache=False, logits_to_keep=count).logits[0]
    truth = logits.log_softmax(-1).gather(1, tokens[0, -count:, None])[:, 0].cpu()
    assert_within_rounding(ours, baseline, truth, most=truth.std() / 10)

    decoded, last = torch.tensor(answer.logprobs), slice(-len(answer.tokens), None)
    print(f"decode: {distance(decoded, baseline[last])=:.5f} {distance(decoded, truth[last])=:.5f}")
    assert distance(decoded, baseline[last]) < 1.5 * distance(baseline, truth)


def test_mla_gives_the_peers_logprobs_within_rounding(serve, tmp_path):
    model = deepseek.latent_checkpoint(tmp_path, "deepseek_v3", **deepseek.REAL).float().cuda()
    backends = "nsa_rocm", "TRITON_MLA"
    servers = [serve(tmp_path, *ARGUMENTS, backend=name, wait=False) for name in backends]
    batch = prompts(5000, 1, 300, 2049, 64)
    hit = [batch[0][:4500] + batch[2], batch[0][:4800] + batch[4][:9]]
    runs = [forced(server.__enter__(), batch) + forced(server, hit) for server in servers]
    assert servers[0].metric("vllm:prefix_cache_hits_total") >= 9000
    assert "Capturing CUDA graphs" in servers[0].log.read_text()

    ours, baseline, truth = logprobs(runs[0]), logprobs(runs[1]), expected(model, runs[0])
    assert_within_rounding(ours, baseline, truth, most=truth.std() / 10)


def test_dsa_follows_the_model_at_its_real_sizes(serve, tmp_path):
    """In bf16 a few of the top 2048 change places, so the yardstick is attending to every key."""
    sizes = deepseek.REAL | {"index_topk": 2048, "index_n_heads": 64}
    model = deepseek.latent_checkpoint(tmp_path, "deepseek_v32", **sizes).float().cuda()
    server = serve(tmp_path, *ARGUMENTS)
    completions = forced(server, prompts(5000, 1, 300, 4097))
    assert "Capturing CUDA graphs" in server.log.read_text()

    ours, truth = logprobs(completions), expected(deepseek.round_indexer(model), completions)
    for layer in model.model.layers:
        layer.self_attn.indexer.index_topk = 8192
    dense = expected(model, completions)
    print(f"{distance(ours, truth)=:.5f} {distance(dense, truth)=:.5f}")
    assert distance(ours, truth) < distance(dense, truth) / 3


def test_vllm_is_unchanged_when_the_backend_is_not_chosen(serve, tmp_path):
    assert "nsa_rocm" in entry_points(group="vllm.general_plugins").names
    checkpoint(tmp_path, "qwen3", torch.float16)
    arguments = tmp_path, *ARGUMENTS, "--enforce-eager"
    servers = [
        serve(*arguments, backend="auto", env=env, wait=False) for env in ({}, {"VLLM_PLUGINS": ""})
    ]
    # One request at a time, so that both servers form the same batches.
    installed, absent = (
        [complete(server.__enter__(), [prompt], 16) for prompt in prompts(300, 1)]
        for server in servers
    )
    assert installed == absent

    logs = [server.log.read_text() for server in servers]
    assert "nsa_rocm runs" not in logs[0]
    first, second = (re.search(r"LLM engine .* with config: (.*)", log)[1] for log in logs)
    assert first == second


def test_a_hybrid_whose_page_size_is_set_by_its_state(serve, tmp_path):
    """With vLLM's own state-space kernels, and states of a real size."""
    mamba = dict(mamba_d_ssm=256, mamba_n_heads=4, mamba_d_state=128, mamba_chunk_size=64)
    model = checkpoint(tmp_path, "falcon_h1", torch.float16, **mamba).float()
    server = serve(tmp_path, *ARGUMENTS, "--enforce-eager", settings=SPARSE)
    assert int(re.search(r"attention block size to (\d+)", server.log.read_text())[1]) > 64
    completions = forced(server, prompts(400, 5))
    truth = expected(model, completions)
    assert distance(logprobs(completions), truth) < truth.std() / 20
    before = server.sparse_queries()
    assert logprobs(forced(server, prompts(1500), 3)).isfinite().all()
    assert server.sparse_queries() - before == 2


def forget_prefixes(server):
    """It fails while pages are still on their way to the CPU."""
    for _ in range(50):
        if server.post("/reset_prefix_cache", {})["success"]:
            return
        time.sleep(0.1)
    pytest.fail("the prefix cache was not reset")


def test_sparse_decode_under_graphs_and_offload(serve, tmp_path):
    model = checkpoint(tmp_path, "qwen3", torch.float16, **SHAPE).float()
    server = serve(tmp_path, *ARGUMENTS, "--kv-offloading-size=1", settings=SPARSE)
    before, batch = server.sparse_queries(), prompts(2049)  # the last chunk replays a decode graph
    cold = forced(server, batch)
    assert server.sparse_queries() - before == 23

    # Forget the prompt on the GPU, and hand the pages that come next to another.
    forget_prefixes(server)
    complete(server, prompts(4000, seed=1), 1)
    forget_prefixes(server)
    assert server.metric("vllm:external_prefix_cache_hits_total") == 0
    restored = forced(server, batch)
    assert server.metric("vllm:external_prefix_cache_hits_total") == 2048
    assert restored == cold

    exact = expected(model, cold)
    make_sparse(model, SparseConfig(**SELECTION), 2049)
    errors = (logprobs(cold) - expected(model, cold)).abs()
    # A near-tie may go either way in 16 bits, so single steps can differ.
    assert errors.median() < (logprobs(cold) - exact).abs().median() / 5


def test_three_minutes_of_mixed_load(serve, tmp_path):
    """With an fp8 cache, speculation and selection. The JIT monitor reports any compilation."""
    checkpoint(tmp_path, "llama", torch.bfloat16, **SHAPE)
    features = ["--kv-cache-dtype=fp8", "--speculative-config", json.dumps(NGRAM)]
    settings = SPARSE | {"exact_layers": 1}
    assert_withstands_load(
        serve(tmp_path, *ARGUMENTS, *features, PROBE, settings=settings, env=PROBE_ENV)
    )


def test_three_minutes_of_lossless_load(serve, tmp_path):
    """Drafts run in graphs, on a cache so small that requests are preempted.

    First, each token must be the best in float32, or lose to it by no more than rounding.
    """
    model = draftable(tmp_path, "llama", dtype=torch.bfloat16, **SHAPE).float().cuda()
    small_cache = "--block-size=64", "--num-gpu-blocks-override=660"
    settings = {"sparse": "lossless", **SELECTION}
    server = serve(tmp_path, *ARGUMENTS, *small_cache, PROBE, settings=settings, env=PROBE_ENV)
    assert "Capturing CUDA graphs of drafts" in server.log.read_text()
    for completion in complete(server, prompts(5000, 3000, 2049, 64, 900), 128):
        truth = reference_logprobs(model, completion)
        own = truth[range(128), completion.tokens]
        assert (truth.max(-1).values - own).max() < 0.1
        assert distance(torch.tensor(completion.logprobs), own) < 0.03
    drafted, accepted = server.draft_counts()
    assert drafted > accepted > drafted / 10 and server.sparse_queries() > 0

    sampled = {"temperature": 0.7, "top_p": 0.9, "presence_penalty": 0.5}
    assert_withstands_load(server, samplings=({}, {"temperature": 0.7}, sampled))
    assert server.metric("vllm:num_preemptions_total") > 0


def test_the_metrics_are_the_counts_under_graphs(serve, tmp_path):
    checkpoint(tmp_path, "llama", torch.bfloat16, **SHAPE)
    settings = metrics.SETTINGS | {"exact_layers": 0}
    server = serve(tmp_path, *ARGUMENTS, "--max-num-batched-tokens=384", settings=settings)
    metrics.assert_metrics_are_the_counts(
        server, "vllm_xargs", heads=8, layers=2, has_statistics=True
    )


def test_an_exact_request_under_graphs(serve, tmp_path):
    """In float32, so that the bounds of the test on the CPU hold."""
    model = checkpoint(tmp_path, "qwen3")
    arguments = "--dtype=float32", "--max-num-batched-tokens=384"
    server = serve(tmp_path, *ARGUMENTS, *arguments, settings=exact_requests.SETTINGS)
    assert "Capturing CUDA graphs" in server.log.read_text()
    exact_requests.assert_exact_requests_are_exact(server, model, "vllm_xargs", beside=3000)


def test_a_model_that_was_trained_with_nsa_recalls_as_it_did_in_training(serve, tmp_path):
    def percentages(*arguments):
        command = sys.executable, EXAMPLES / "train_nsa.py", *arguments
        print(text := subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.decode())
        return map(float, re.findall(r"^recall .*: (.*)%$", text, re.MULTILINE))

    own, without_selection = percentages("train", tmp_path)
    server = serve(tmp_path, *ARGUMENTS, "--max-model-len=1024", example="nsa_checkpoint.sh")
    (served,) = percentages("ask", "--url", server.url)
    assert abs(served - own) <= 2 and served > without_selection + 50
    assert server.sparse_queries() > 0


@pytest.mark.parametrize("kind", ["qwen2_moe", "qwen3_moe", "gpt_oss"])
def test_a_family_with_experts(serve, tmp_path, kind):
    """With vLLM's own experts, whose Triton kernel would multiply float32 as TF32."""
    in_float32 = partial(serve, env={"TRITON_F32_DEFAULT": "ieee"})
    arguments = *ARGUMENTS[1:], "--max-model-len=640", "--enforce-eager"
    assert_exact_and_sparse(in_float32, tmp_path, kind, *arguments)
