"""Models and engine features in a real server on the CPU, with tiny seeded checkpoints."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator

from in_vllm.test_serve_features import (
    MIXED_WINDOWS,
    MODELS,
    SELECTION,
    SPARSE,
    assert_one_layer_selected,
)
from nsa_backend import PagedKVCache, SparseConfig
from nsa_backend._methods.infllm import InfLLMConfig
from support import exact_requests, forked, metrics
from support.models import (
    assert_greedy,
    checkpoint,
    complete,
    generate,
    make_sparse,
    prompts,
    reference_logprobs,
)
from support.models_trained import minicpm_checkpoint

pytestmark = [pytest.mark.engine, pytest.mark.host]

ARGUMENTS = ["--skip-tokenizer-init", "--chunked-prefill-size=128", "--max-total-tokens=4096"]
TWO_RANKS = {"SGLANG_CPU_OMP_THREADS_BIND": "0|0", "SGLANG_NCCL_SO_PATH": "none"}  # over gloo
GEMMA2 = MODELS["gemma2"] | {"hidden_act": "gelu_pytorch_tanh"}
GPT_OSS = MIXED_WINDOWS | {"num_local_experts": 2, "num_experts_per_tok": 2, "swiglu_limit": 7.0}


def stats(server):
    return server.post("/server_info", None)["internal_states"][0]["nsa_rocm"]


@pytest.mark.parametrize(
    ("kind", "config", "pools"),
    [
        ("gemma2", GEMMA2, "--disable-hybrid-swa-memory"),
        ("gpt_oss", GPT_OSS, "--swa-full-tokens-ratio=0.2"),
    ],
    ids=["window-and-softcap", "sinks-and-a-pool-for-windows"],
)
def test_mixed_windows(serve_sglang, tmp_path, kind, config, pools):
    """Only the global layer selects, and a budget that covers the context changes nothing."""
    model = checkpoint(tmp_path, kind, **config)
    server = serve_sglang(tmp_path, *ARGUMENTS, pools, settings=SPARSE)
    assert ("SWAKVPool" in server.log.read_text()) == (kind == "gpt_oss")
    complete(server, prompts(1000, seed=2), 4)  # more than the windows' pool holds
    assert_greedy(model, complete(server, prompts(200, 5, 70), 6))
    assert_greedy(model, complete(server, [prompts(200)[0] + prompts(40, seed=1)[0]], 6))
    assert_one_layer_selected(stats(server), 3)


@pytest.mark.parametrize(
    ("arguments", "env"),
    [
        (["--page-size=128"], {"SGLANG_USE_HND_KVCACHE": "1"}),
        (["--model-impl=transformers"], {}),
        (["--pp-size=2"], TWO_RANKS),
    ],
    ids=["hnd", "transformers-model", "pipeline-parallel"],
)
def test_sparse_decode_is_the_oracles(serve_sglang, tmp_path, arguments, env):
    model = checkpoint(tmp_path, "qwen3")
    server = serve_sglang(tmp_path, *ARGUMENTS, *arguments, settings=SPARSE, env=env)
    short, long = complete(server, prompts(200, 440), 16)  # generating completes a block
    assert server.sparse_queries() == 15
    assert_greedy(model, [short])
    make_sparse(model, SparseConfig(**SELECTION), 440)
    assert_greedy(model, [long])


def test_sparse_prefill_is_the_oracles(serve_sglang, tmp_path):
    model, sizes = checkpoint(tmp_path, "qwen3"), SELECTION | {"prefill_budget": 64}
    arguments = *ARGUMENTS, "--chunked-prefill-size=384"
    server = serve_sglang(tmp_path, *arguments, settings=SPARSE | sizes | {"sparse": "all"})
    completions = complete(server, prompts(700), 4)
    assert server.sparse_queries() == 700 - 384 - 128 + 3  # the end of a chunk is exact
    make_sparse(model, SparseConfig(**sizes, prefill=True), 700, chunk=384)
    assert_greedy(model, completions)


def test_an_exact_request_on_a_sparse_server(serve_sglang, tmp_path):
    model, arguments = checkpoint(tmp_path, "qwen3"), [*ARGUMENTS, "--chunked-prefill-size=384"]
    server = serve_sglang(tmp_path, *arguments, settings=exact_requests.SETTINGS)
    exact_requests.assert_exact_requests_are_exact(server, model, "custom_params")
    exact_requests.assert_scoring_is_exact(server, model)


@pytest.mark.parametrize(
    ("arguments", "env", "exact_layers"),
    [([], {}, 0), (["--tp-size=2"], TWO_RANKS, 0), (["--pp-size=2"], TWO_RANKS, 1)],
    ids=["one-worker", "tensor-parallel", "a-stage-with-no-sparse-layer"],
)
def test_the_metrics_are_the_counts(serve_sglang, tmp_path, arguments, env, exact_layers):
    checkpoint(tmp_path, "qwen3")
    arguments = *ARGUMENTS, *arguments, "--chunked-prefill-size=384", "--enable-metrics"
    settings = metrics.SETTINGS | {"exact_layers": exact_layers}
    server = serve_sglang(tmp_path, *arguments, settings=settings, env=env)
    metrics.assert_metrics_are_the_counts(server, "custom_params", heads=4, layers=2 - exact_layers)


def test_a_mixed_batch_tells_prompts_from_generation(serve_sglang, tmp_path):
    """A radix hit leaves one token of a prompt, which runs beside a request that is generating."""
    model = checkpoint(tmp_path, "qwen3")
    server = serve_sglang(tmp_path, *ARGUMENTS, "--enable-mixed-chunk", settings=SPARSE)
    long, other = prompts(440, 385)
    complete(server, [other], 1)
    with ThreadPoolExecutor() as pool:  # SGLang mixes no batch that returns logprobs
        running = pool.submit(complete, server, [long], 300, logprobs=False)
        while not server.sparse_queries() and not running.done():
            time.sleep(0.01)
        hits = [generate(server, [other], 1, logprobs=False)[0] for _ in range(3)]
        assert not running.done()
    assert server.sparse_queries() == 299
    for hit, cached in hits:
        assert cached == 384 and hit.tokens == reference_logprobs(model, hit).argmax(-1).tolist()
    make_sparse(model, SparseConfig(**SELECTION), 440)
    (generated,) = running.result()
    assert generated.tokens == reference_logprobs(model, generated).argmax(-1).tolist()


def test_exact_tensor_parallel_at_sglangs_own_page_size(serve_sglang, tmp_path):
    model = checkpoint(tmp_path, "qwen3")
    arguments = *ARGUMENTS, "--page-size=1", "--tensor-parallel-size=2"
    server = serve_sglang(tmp_path, *arguments, env=TWO_RANKS)
    assert_greedy(model, complete(server, prompts(200, 5), 6))


def test_minicpm_is_the_oracles_model(serve_sglang, tmp_path):
    rule = InfLLMConfig(topk=3, init_blocks=1, window_size=64, dense_len=300)
    model = minicpm_checkpoint(tmp_path, rule, head_dim=32)
    server = serve_sglang(tmp_path, *ARGUMENTS)
    assert "nsa_rocm runs InfLLM-V2 as trained: 4 blocks of 64" in server.log.read_text()
    start, more = prompts(372, 400)
    (decoded,) = complete(server, [start], 16)
    ((hit, cached),) = generate(server, [start + decoded.tokens + more], 3)
    assert cached == 384  # on a page that decoding completed
    assert server.sparse_queries() == (387 - 299) + (790 - 384)
    assert_greedy(model, [decoded, hit])
    model.rule = replace(rule, dense_len=1024)
    with pytest.raises(AssertionError):
        assert_greedy(model, [decoded])


BUDGET = 32 << 20


def serve_within_budget(*arguments):
    KVCacheConfigurator._profile_available_bytes = lambda *_: BUDGET
    forked.command(*arguments)


def test_the_pool_and_its_summaries_fill_the_budget_together(serve_sglang, tmp_path, monkeypatch):
    checkpoint(tmp_path, "qwen3", num_hidden_layers=4)
    monkeypatch.setattr(
        forked.SglangServer, "function", "in_sglang.test_models:serve_within_budget"
    )
    server = serve_sglang(tmp_path, "--skip-tokenizer-init", settings=SPARSE | {"exact_layers": 1})
    pages = server.post("/server_info", None)["max_total_num_tokens"] // 64
    cache = PagedKVCache.allocate(pages, 64, 2, 64, torch.float32)._with_summaries(SparseConfig())
    assert 0.99 * BUDGET < 4 * 2 * cache.k.nbytes + 3 * cache.summaries.nbytes <= BUDGET
