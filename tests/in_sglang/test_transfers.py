"""Selection on keys that were not computed in place: from host memory, or from another server."""

import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from in_sglang.test_models import ARGUMENTS, GPT_OSS
from in_vllm.test_serve_features import SELECTION, SPARSE
from nsa_backend import SparseConfig
from support import forked
from support.models import (
    Completion,
    assert_greedy,
    checkpoint,
    complete,
    generate,
    make_sparse,
    prompts,
)

pytestmark = [pytest.mark.engine, pytest.mark.host]

HOST_CACHE = ["--enable-hierarchical-cache", "--hicache-ratio=8", "--max-total-tokens=1024"]
HOST_CACHE += ["--hicache-io-backend=direct", "--hicache-mem-layout=layer_first"]
LOOPBACK = {"UCX_TLS": "self,tcp", "UCX_NET_DEVICES": "lo"}


@pytest.fixture(autouse=True)
def without_gpu_memory(monkeypatch):
    monkeypatch.setattr(forked.SglangServer, "function", "support.sglang_transfers:command")


@pytest.mark.parametrize(
    ("kind", "config", "pools"),
    [("qwen3", {}, []), ("gpt_oss", GPT_OSS, ["--swa-full-tokens-ratio=0.8"])],
    ids=["one-pool", "a-pool-for-windows"],
)
def test_a_prefix_comes_back_from_host_memory(serve_sglang, tmp_path, kind, config, pools):
    """In between, other prompts take its pages and leave their own summaries there."""
    checkpoint(tmp_path, kind, **config)
    server = serve_sglang(tmp_path, *ARGUMENTS, *HOST_CACHE, *pools, settings=SPARSE)
    prompt, *others = prompts(700, 830, 830)
    (cold,) = complete(server, [prompt], 8)
    for other in others:
        complete(server, [other], 2)
    before = server.sparse_queries()
    ((restored, cached),) = generate(server, [prompt], 8)
    assert cached == 640 and server.sparse_queries() - before == 7
    assert restored.tokens == cold.tokens
    assert restored.logprobs == pytest.approx(cold.logprobs, abs=1e-4)


def test_a_prefill_server_hands_requests_to_a_sparse_decode_server(serve_sglang, tmp_path):
    """The second request gets the first one's pages, and so their summaries."""
    model = checkpoint(tmp_path, "qwen3")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
    arguments = [*ARGUMENTS, "--disaggregation-transfer-backend=nixl", "--skip-server-warmup"]
    arguments += [f"--disaggregation-bootstrap-port={port}", "--max-total-tokens=1024"]
    start = partial(serve_sglang, tmp_path, *arguments, settings=SPARSE, env=LOOPBACK, wait=False)
    servers = [start(f"--disaggregation-mode={role}") for role in ("prefill", "decode")]
    prefill, decode = (server.__enter__() for server in servers)

    for room, prompt in enumerate(prompts(440, 440), 1):
        sampling = {"max_new_tokens": 16, "temperature": 0, "ignore_eos": True}
        body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}
        body |= {"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": room}
        with ThreadPoolExecutor() as pool:
            _, reply = pool.map(
                lambda each, body=body: each.post("/generate", body, timeout=60), servers
            )
        logprobs = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
        make_sparse(model, SparseConfig(**SELECTION), len(prompt))
        assert_greedy(model, [Completion(prompt, reply["output_ids"], logprobs)])
    assert prefill.sparse_queries() == 0
    assert 30 <= decode.sparse_queries() <= 32  # the scheduler may run a step past a request's end
