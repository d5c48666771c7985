"""Tiny models with MLA and DSA in a real vLLM engine, against transformers."""

import json

import pytest
import torch

from conftest import HAS_GPU
from support import deepseek, metrics
from support.families import serve_in_float32
from support.models import assert_greedy, complete, prompts, reference_logprobs

ARGUMENTS = ["--skip-tokenizer-init", "--max-model-len=1024", "--max-num-batched-tokens=160"]
ARGUMENTS += ["--max-num-seqs=4", "--enable-prefix-caching"]
ARGUMENTS += ["--kv-cache-memory-bytes=64M", "--gpu-memory-utilization=0.05"]
NEW = 6
in_sweep = pytest.mark.sweep


def completions_of(server, least_hits=640):
    """Chunks of both forms beside decodes, and then a prefix hit with a short and a long rest."""
    batch = prompts(20, 400, 90)
    completions = complete(server, batch, NEW)
    completions += complete(server, [batch[1], batch[1][:330] + batch[2]], NEW)
    assert server.metric("vllm:prefix_cache_hits_total") >= least_hits
    if HAS_GPU:
        assert "Capturing CUDA graphs" in server.log.read_text()
    return completions


@pytest.mark.parametrize("kind", ["deepseek_v3", pytest.param("glm4_moe_lite", marks=in_sweep)])
def test_mla_gives_the_models_logprobs(serve, tmp_path, kind):
    model = deepseek.latent_checkpoint(tmp_path, kind)
    server = serve_in_float32(serve, tmp_path, *ARGUMENTS)
    assert_greedy(model, completions_of(server))
    assert "nsa_rocm runs exact latent attention (MLA)" in server.log.read_text()


@pytest.mark.parametrize(
    "kind",
    ["deepseek_v32", *(pytest.param(kind, marks=in_sweep) for kind in ("glm_moe_dsa", "hy_v4"))],
)
def test_dsa_gives_the_models_logprobs(serve, tmp_path, kind):
    model = deepseek.round_indexer(deepseek.latent_checkpoint(tmp_path, kind))
    server = serve_in_float32(serve, tmp_path, *ARGUMENTS)
    deepseek.assert_greedy_but_for_fp8(model, completions := completions_of(server))
    assert server.sparse_queries() >= 400 - deepseek.TOPK
    metrics.assert_sparse_queries_are_exported(server)

    for layer in model.model.layers:  # and the test would fail if the indexer's choice were ignored
        if layer.self_attn.indexer is not None:
            layer.self_attn.indexer.index_topk = 1024
    with pytest.raises(AssertionError):
        deepseek.assert_greedy_but_for_fp8(model, completions, tolerance=0.05)


@in_sweep
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.host)])
def test_kimi_linear_gives_the_models_logprobs(serve, tmp_path, ranks):
    """A prefix hit also needs the states of KDA's layers, which vLLM keeps at only some pages."""
    model = deepseek.latent_checkpoint(tmp_path, "kimi_linear", first_k_dense_replace=1)
    server = serve_in_float32(serve, tmp_path, *ARGUMENTS, f"--tensor-parallel-size={ranks}")
    assert_greedy(model, completions_of(server, least_hits=384))
    assert "nsa_rocm runs exact latent attention (MLA)" in server.log.read_text()


@in_sweep
@pytest.mark.parametrize("kind", ["deepseek_v3", "deepseek_v32", "hy_v4"])
def test_with_mtp_the_output_is_the_same(serve, tmp_path, kind):
    model = deepseek.round_indexer(deepseek.with_mtp(tmp_path, kind))
    speculation = "--speculative-config", json.dumps(deepseek.MTP)
    server = serve_in_float32(serve, tmp_path, *ARGUMENTS, *speculation)
    batch = prompts(20, 400)
    deepseek.assert_greedy_but_for_fp8(model, complete(server, batch, 2 * NEW))
    assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > 0


@in_sweep
@pytest.mark.host
@pytest.mark.parametrize("kind", ["deepseek_v3", "deepseek_v32", "hy_v4"])
def test_two_ranks_and_experts(serve, tmp_path, kind):
    """Hy4's experts are clamped, which the CPU platform cannot do, so its layers have none."""
    model = deepseek.latent_checkpoint(tmp_path, kind, first_k_dense_replace=1)
    server = serve_in_float32(serve, tmp_path, *ARGUMENTS, "--tensor-parallel-size=2")
    deepseek.assert_greedy_but_for_fp8(deepseek.round_indexer(model), completions_of(server))


@in_sweep
@pytest.mark.parametrize("cache", ["fp8", "fp8_ds_mla"])
def test_an_fp8_cache_only_rounds_the_latents(serve, tmp_path, cache):
    """With DSA every key is kept, so that only the cache's rounding shows."""
    if cache == "fp8":
        model = deepseek.latent_checkpoint(tmp_path, "deepseek_v3")
    else:
        sizes = {"kv_lora_rank": 512, "index_topk": 512}
        model = deepseek.latent_checkpoint(tmp_path, "deepseek_v32", **sizes)
    server = serve_in_float32(serve, tmp_path, *ARGUMENTS, f"--kv-cache-dtype={cache}")
    completions = completions_of(server)

    def error():
        found = torch.tensor([each.logprobs for each in completions])
        own = [reference_logprobs(model, each)[range(NEW), each.tokens] for each in completions]
        return (found - torch.stack(own)).square().mean().sqrt()

    def rounded(latents, rotary):
        if cache == "fp8":
            return (part.to(torch.float8_e4m3fn).float() for part in (latents, rotary))
        groups = deepseek.in_fp8(latents.unflatten(-1, (4, 128)))
        return groups.flatten(-2), rotary.bfloat16().float()

    from_unrounded = error()
    for layer in model.model.layers:
        expand = layer.self_attn.expand_kv
        layer.self_attn.expand_kv = lambda *parts, expand=expand: expand(*rounded(*parts))
    assert error() < from_unrounded / 4


@pytest.mark.host
@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        ([], {"sparse": "decode"}, r"this one has latent attention \(MLA\)"),
        (["--kv-cache-dtype=fp8_ds_mla"], None, "a cache of fp8_ds_mla.*set --kv-cache-dtype"),
        pytest.param(["--enable-lora"], None, "LoRA with latent attention", marks=in_sweep),
    ],
    ids=["sparse", "format", "lora"],
)
def test_what_is_not_served_is_refused_by_name(serve, tmp_path, arguments, settings, message):
    deepseek.latent_checkpoint(tmp_path, "deepseek_v3")
    with pytest.raises(Exception, match=message):
        serve_in_float32(serve, tmp_path, *ARGUMENTS, *arguments, settings=settings)


@in_sweep
@pytest.mark.host
@pytest.mark.parametrize(
    ("kind", "config", "message"),
    [
        (
            "kimi_linear",
            {"linear_attn_config": deepseek.KDA | {"use_full_rank_gate": True}},
            "only in Kimi Linear, and not in Kimi K3",
        ),
        (
            "hy_v4",
            {"layer_types": ["full_attention", "indexed_attention"]},
            "all of a model's layers",
        ),
    ],
    ids=["Kimi K3", "DSA in some layers"],
)
def test_a_variant_is_refused_by_name(serve, tmp_path, kind, config, message):
    deepseek.latent_checkpoint(tmp_path, kind)
    with pytest.raises(Exception, match=message):
        serve_in_float32(serve, tmp_path, *ARGUMENTS, f"--hf-overrides={json.dumps(config)}")
