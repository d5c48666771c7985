"""Checkpoints that were trained sparse, in a real server, with seeded random weights."""

import os
from dataclasses import replace

import pytest
import torch

from nsa_backend import NSAConfig
from nsa_backend._methods.infllm import InfLLMConfig
from support import metrics
from support.models import assert_greedy, complete, prompts, reference_logprobs
from support.models_trained import (
    fla_checkpoint,
    llama_nsa_checkpoint,
    minicpm_checkpoint,
    nsa_checkpoint,
)

pytestmark = pytest.mark.engine

CHUNK = 421  # ends inside a block
ON_CPU = ["--dtype=float32", "--skip-tokenizer-init", f"--max-num-batched-tokens={CHUNK}"]
ON_CPU += ["--max-model-len=1024", "--kv-cache-memory-bytes=64M"]
# A fixed cache size lets several servers share the GPU.
ON_GPU = ["--dtype=float16", "--skip-tokenizer-init", "--max-num-batched-tokens=2048"]
ON_GPU += ["--max-num-seqs=8", "--kv-cache-memory-bytes=256M", "--gpu-memory-utilization=0.05"]
GPU_SHAPE = dict(hidden_size=1024, num_attention_heads=8, head_dim=128)
GPU_SHAPE["max_position_embeddings"] = 8192


def selecting(completions, selects_from, cached=0):
    """How many of their queries had a context that is long enough to select."""
    contexts = [len(prompt) + len(tokens) - 1 for prompt, tokens, _ in completions]
    return sum(max(0, last - max(cached, selects_from - 1)) for last in contexts)


def assert_every_route_is_the_models(server, model, selects_from, dense):
    """Decoding, one prefill, chunks and a prefix hit. The rule `dense` must give other answers."""
    short, start, more = prompts(5, 372, 400)
    brief, decoded = complete(server, [short, start], 16)  # crosses the end of a block
    text = start + decoded.tokens[:-1]
    (whole,) = complete(server, [text], 1, cache_salt="whole")
    (chunked,) = complete(server, [text + more], 3, cache_salt="chunked")
    assert len(whole.prompt) < CHUNK < len(chunked.prompt)
    assert server.metric("vllm:prefix_cache_hits_total") == 0
    (hit,) = complete(server, [text + more], 3)  # on pages that decoding completed
    assert server.metric("vllm:prefix_cache_hits_total") == 384

    cold = [decoded, whole, chunked]
    queries = selecting(cold, selects_from) + selecting([hit], selects_from, cached=384)
    assert server.sparse_queries() == queries
    metrics.assert_sparse_queries_are_exported(server)
    assert whole.logprobs == pytest.approx(decoded.logprobs[-1:], abs=1e-4)
    assert hit.logprobs == pytest.approx(chunked.logprobs, abs=1e-4)
    assert_greedy(model, [brief, *cold, hit])
    model.rule = dense
    for completion in cold:
        with pytest.raises(AssertionError):
            assert_greedy(model, [completion])


@pytest.mark.host
def test_nsa_is_flash_linear_attentions_model(serve, tmp_path, monkeypatch):
    """The server cannot import that package."""
    rule = NSAConfig(block_size=16, block_count=6, window=40)
    shape = dict(hidden_size=112, num_heads=6, num_kv_heads=2, head_dim=32)
    options = dict(qkv_bias=True, tie_word_embeddings=True, rope_theta=500.0, norm_eps=1e-3)
    model = fla_checkpoint(tmp_path, monkeypatch, rule, **shape, **options)
    (tmp_path / "fla.py").write_text("raise SystemExit('flash-linear-attention was imported')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    server = serve(tmp_path, *ON_CPU, example="nsa_checkpoint.sh")
    assert "nsa_rocm runs NSA as trained: 6 blocks of 16" in server.log.read_text()
    assert_every_route_is_the_models(server, model, 6 * 16 + 1, replace(rule, block_count=50))


@pytest.mark.host
def test_llama_nsa_is_the_oracles_model(serve, tmp_path):
    """With the sizes of zen-E/NSA-1B's attention, and no settings."""
    rule = NSAConfig(block_size=16, block_count=16, window=128, force_current_only=True)
    model = llama_nsa_checkpoint(tmp_path, rule, num_attention_heads=32)
    server = serve(tmp_path, *ON_CPU)
    log = server.log.read_text()
    assert "16 blocks of 16 with the current forced, window 128" in log and "true top 16" in log
    assert_every_route_is_the_models(server, model, 257, replace(rule, force_current_only=False))


@pytest.mark.host
def test_minicpm_is_the_oracles_model(serve, tmp_path):
    rule = InfLLMConfig(topk=3, init_blocks=1, window_size=64, dense_len=300)
    model = minicpm_checkpoint(tmp_path, rule, head_dim=32)
    server = serve(tmp_path, *ON_CPU)
    assert "nsa_rocm runs InfLLM-V2 as trained: 4 blocks of 64" in server.log.read_text()
    assert_every_route_is_the_models(server, model, 300, replace(rule, dense_len=1024))


def typical_error(model, completion):
    """The median, since a near-tie may go either way in 16 bits, and single steps then differ."""
    logprobs = reference_logprobs(model, completion)
    expected = logprobs[range(len(logprobs)), completion.tokens]
    return (torch.tensor(completion.logprobs) - expected).abs().median().item()


def assert_graphs_run_the_model(server, model, selects_from, dense):
    start_up, before = server.log.read_text(), server.sparse_queries()
    assert "Capturing CUDA graphs" in start_up and "JIT monitor activated" in start_up
    long, other, short, tail = prompts(4097, 3000, 5, 7)
    cold = complete(server, [long], 32)  # the last chunk replays a decode graph
    cold += complete(server, [other, short], 32)
    hit = complete(server, [long + tail], 32)  # its prefill replays piecewise graphs
    assert server.metric("vllm:prefix_cache_hits_total") == 4096
    queries = selecting(cold, selects_from) + selecting(hit, selects_from, cached=4096)
    assert server.sparse_queries() - before == queries
    assert "JIT compilation during" not in server.log.read_text().removeprefix(start_up)

    errors = [typical_error(model, completion) for completion in cold + hit]
    model.rule = dense
    dense_errors = [typical_error(model, completion) for completion in (*cold[:2], *hit)]
    print(f"{errors=} {dense_errors=}")
    assert max(errors) < min(dense_errors) / 20


@pytest.mark.gpu
def test_nsa_under_graphs(serve, tmp_path):
    rule = NSAConfig(block_size=64, block_count=8, window=256)
    model = nsa_checkpoint(tmp_path, rule, torch.float16, **GPU_SHAPE).cuda()
    server = serve(tmp_path, *ON_GPU)
    assert_graphs_run_the_model(server, model, 8 * 64 + 1, replace(rule, block_count=128))


@pytest.mark.gpu
def test_minicpm_under_graphs(serve, tmp_path):
    rule = InfLLMConfig(topk=6, init_blocks=1, window_size=128, dense_len=1000)
    model = minicpm_checkpoint(tmp_path, rule, torch.float16, **GPU_SHAPE).cuda()
    server = serve(tmp_path, *ON_GPU)
    assert_graphs_run_the_model(server, model, 1000, replace(rule, dense_len=8192))
