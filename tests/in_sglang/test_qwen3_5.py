"""Qwen3.5, a hybrid with images and an MTP head, in a real server on the CPU."""

import json
import time
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from sglang.srt.arg_groups import mamba_hook
from sglang.srt.layers.attention import hybrid_linear_attn_backend
from sglang.srt.mem_cache.pool_host import common, mamba, mha

from in_sglang.test_models import BUDGET, serve_within_budget
from in_sglang.test_speculation import CHAIN, NEW, verify_steps
from in_sglang.test_transfers import HOST_CACHE
from nsa_backend import PagedKVCache, SparseConfig
from support import forked, qwen3_5
from support.families import SELECTION, SETTINGS
from support.images import random_image
from support.models import (
    Completion,
    assert_greedy,
    complete,
    generate,
    make_sparse,
    prompts,
    reference_logprobs,
)
from support.ties import assert_greedy_but_for_ties

pytestmark = [pytest.mark.engine, pytest.mark.host]

ARGUMENTS = ["--chunked-prefill-size=128", "--max-running-requests=4", "--max-mamba-cache-size=32"]
TEXT_ONLY = ["--skip-tokenizer-init", "--max-total-tokens=4096"]
LONG = 3 * 128 + 1  # its last token is alone in its chunk, whether computed or found in the cache


def checkpoint(folder, kind="qwen3_5"):
    """With two keys that transformers does without. SGLang ignores `layer_types`."""
    model, file = qwen3_5.checkpoint(folder, kind), folder / "config.json"
    config = json.loads(file.read_text())
    config["text_config"]["full_attention_interval"] = 2
    config["vision_config"]["deepstack_visual_indexes"] = []
    file.write_text(json.dumps(config))
    return model


def keep_accepted_states(caches, slots, steps, track_slots, track_steps, **options):
    assert options == {"src_indices_raw": None, "skip_ssm": False}
    copy = hybrid_linear_attn_backend.HybridLinearAttnBackend._scatter_speculative_state_with_mask
    states = caches.temporal, *caches.conv
    drafted = caches.intermediate_ssm, *caches.intermediate_conv_window
    for state, after_each_draft in zip(states, drafted, strict=True):
        copy(state, after_each_draft, slots, steps)
        if track_slots is not None:
            copy(state, after_each_draft, track_slots, track_steps)


def copy_to_host(src_ptrs, dst_ptrs, src_indices, dst_indices, page_size):
    """Each buffer of the host is [pages, layers, page, ...]. The device has one for each layer."""
    layers = len(src_ptrs) // len(dst_ptrs)
    for at, source in enumerate(src_ptrs):
        target = dst_ptrs[at // layers][:, at % layers]
        target[dst_indices // page_size, dst_indices % page_size] = source[src_indices]


def copy_from_host(src_ptrs, dst_ptrs, src_indices, dst_indices, layer_id, page_size):
    for source, target in zip(src_ptrs, dst_ptrs, strict=True):
        target[dst_indices] = source[src_indices // page_size, layer_id, src_indices % page_size]


def serve_with_gpu_defaults(*arguments):
    """Let the radix cache keep DeltaNet's states beside pages, which SGLang allows only on GPUs."""
    mamba_hook._platform_supports_mamba_cache_extra_buffer = lambda: True
    torch.Tensor.pin_memory = lambda tensor: tensor
    hybrid_linear_attn_backend.scatter_mamba_states_after_mtp_verify = keep_accepted_states
    common._cuda_host_register = lambda *_: None
    for pool in mamba, mha:
        pool.transfer_kv_all_layer_direct_lf_pf = copy_to_host
        pool.transfer_kv_per_layer_direct_pf_lf = copy_from_host
    serve_within_budget(*arguments)


@pytest.fixture
def serve_hybrid(serve_sglang, tmp_path, monkeypatch):
    monkeypatch.setattr(
        forked.SglangServer, "function", "in_sglang.test_qwen3_5:serve_with_gpu_defaults"
    )

    def start(*arguments, settings=SETTINGS):
        env = {"SGLANG_MAMBA_CONV_DTYPE": "float32"}
        return serve_sglang(tmp_path, *ARGUMENTS, *arguments, settings=settings, env=env)

    return start


@pytest.mark.parametrize("kind", ["qwen3_5", pytest.param("qwen3_5_moe", marks=pytest.mark.sweep)])
def test_the_radix_cache_and_sparse_decode(serve_hybrid, tmp_path, kind):
    """The short requests stay under the budget, so they are exact."""
    model = checkpoint(tmp_path, kind)
    server = serve_hybrid("--skip-tokenizer-init", settings=SETTINGS | {"exact_layers": 0})
    assert_greedy(model, complete(server, prompts(200, 5), 4))
    ((computed, _),) = generate(server, prompts(LONG, seed=1), 4)
    ((found, cached),) = generate(server, prompts(LONG, seed=1), 4)
    assert cached == LONG - 1
    assert server.sparse_queries() == 2 * 3, "a prompt's last token must not select"
    with pytest.raises(AssertionError):
        assert_greedy(model, [computed])
    make_sparse(model, SparseConfig(**SELECTION), LONG)
    assert_greedy(model, [computed, found])

    pages = server.post("/server_info", None)["max_total_num_tokens"] // 64
    cache = PagedKVCache.allocate(pages, 64, 2, 64, torch.float32)._with_summaries(SparseConfig())
    assert (
        0.99 * BUDGET < 2 * cache.k.nbytes + cache.summaries.nbytes <= BUDGET
    )  # none for DeltaNet


@pytest.mark.sweep
def test_a_last_prompt_token_is_exact_beside_a_request_that_generates(serve_hybrid, tmp_path):
    model, server = checkpoint(tmp_path), serve_hybrid(*TEXT_ONLY, "--enable-mixed-chunk")
    long, other = prompts(440, LONG)
    complete(server, [other], 1)
    with ThreadPoolExecutor() as pool:  # SGLang mixes no batch that returns logprobs
        running = pool.submit(complete, server, [long], 200, logprobs=False)
        while not server.sparse_queries() and not running.done():
            time.sleep(0.01)
        ((hit, cached),) = generate(server, [other], 1, logprobs=False)
        assert not running.done()
    assert cached == LONG - 1 and server.sparse_queries() == 199
    assert hit.tokens == reference_logprobs(model, hit).argmax(-1).tolist()
    make_sparse(model, SparseConfig(**SELECTION), 440)
    (generated,) = running.result()
    assert generated.tokens == reference_logprobs(model, generated).argmax(-1).tolist()


@pytest.mark.sweep
def test_sparse_prefill_is_the_oracles(serve_hybrid, tmp_path):
    model, sizes = checkpoint(tmp_path), SELECTION | {"prefill_budget": 64}
    settings = SETTINGS | sizes | {"sparse": "all"}
    server = serve_hybrid(*TEXT_ONLY, "--chunked-prefill-size=384", settings=settings)
    completions = complete(server, prompts(700), 4)
    assert server.sparse_queries() == 700 - 384 - 128 + 3  # the end of a chunk is exact
    make_sparse(model, SparseConfig(**sizes, prefill=True), 700, chunk=384)
    assert_greedy(model, completions)


@pytest.mark.sweep
def test_an_exact_server_sees_an_image(serve_hybrid, tmp_path):
    """It lies across the end of a chunk, and M-RoPE numbers its rows and columns apart."""
    model, server = checkpoint(tmp_path), serve_hybrid("--max-total-tokens=4096", settings={})
    assert_greedy(model, complete(server, prompts(LONG, 5), 4))
    image, text = random_image(192, 128), 5 * "Look at this picture. " + qwen3_5.IMAGE + "Well?"
    image.save(file := tmp_path / "image.png")
    sampling = {"max_new_tokens": 4, "temperature": 0, "ignore_eos": True}
    body = {"text": text, "image_data": b64encode(file.read_bytes()).decode()}
    reply = server.post("/generate", body | {"sampling_params": sampling, "return_logprob": True})
    logprobs = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
    inputs = qwen3_5.save_processor(tmp_path)(images=image, text=text, return_tensors="pt")
    assert_greedy(
        model,
        [Completion(inputs.input_ids[0].tolist(), reply["output_ids"], logprobs)],
        pixel_values=inputs.pixel_values,
        image_grid_thw=inputs.image_grid_thw,
        mm_token_type_ids=torch.nn.functional.pad(inputs.mm_token_type_ids, (0, 3)),
    )


@pytest.mark.sweep
@pytest.mark.parametrize("settings", [{}, SETTINGS], ids=["exact", "sparse"])
def test_greedy_output_is_that_without_the_mtp_head(serve_hybrid, tmp_path, settings):
    model, batch = checkpoint(tmp_path), prompts(60, LONG)
    head = "--speculative-algorithm=NEXTN", "--speculative-num-draft-tokens=4", *CHAIN
    server = serve_hybrid(*TEXT_ONLY, *head, settings=settings)
    short, long = complete(server, batch, NEW)
    assert NEW / 4 < verify_steps(server, batch[1]) < NEW  # some drafts are right, and some wrong
    assert_greedy(model, [short])
    if settings:
        assert server.sparse_queries() > NEW
        make_sparse(model, SparseConfig(**SELECTION), LONG)
    assert_greedy_but_for_ties(model, [long])


@pytest.mark.sweep
def test_a_prefix_comes_back_from_host_memory(serve_hybrid, tmp_path):
    """In between, other prompts take its pages and leave their own summaries there."""
    model, (prompt, *others) = checkpoint(tmp_path), prompts(700, 830, 830)
    server = serve_hybrid(*TEXT_ONLY, *HOST_CACHE, "--hicache-mem-layout=page_first_direct")
    for each in prompt, *others:
        complete(server, [each], 2)
    ((restored, cached),) = generate(server, [prompt], 8)
    assert cached == 640
    make_sparse(model, SparseConfig(**SELECTION), len(prompt))
    assert_greedy_but_for_ties(model, [restored])
