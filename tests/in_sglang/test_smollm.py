"""A real `sglang serve` process with real weights, on the CPU."""

import json
import os

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from in_vllm.test_serve_smollm import LEDGER, MODEL
from nsa_backend._tools.engines import VllmServer
from support.models import assert_greedy, complete, generate, prompts, reference_logprobs

pytestmark = [pytest.mark.engine, pytest.mark.host]


@pytest.fixture(scope="module")
def folder():
    return snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])


@pytest.fixture(scope="module")
def model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture(scope="module")
def encode(folder):
    return transformers.AutoTokenizer.from_pretrained(folder).encode


def test_greedy_output_equals_transformers(serve_sglang, folder, model, encode):
    arguments = "--chunked-prefill-size=256", "--max-total-tokens=4096"
    server = serve_sglang(folder, *arguments, example="sglang_sparse_decode.sh")
    assert_greedy(model, complete(server, [encode("The capital of France is")], 8))

    ((chunked, cached),) = generate(server, [encode(LEDGER + " Crate 7 holds")], 8)
    assert len(chunked.prompt) > 2 * 256 and cached == 0
    ((hit, cached),) = generate(server, [encode(LEDGER + " So crate 41 holds")], 8)
    assert cached >= 512
    assert_greedy(model, [chunked, hit])

    batch = ["def fibonacci(n):", LEDGER[900:], "Water boils at", "One"]
    assert_greedy(model, complete(server, [encode(text) for text in batch], 8))

    assert server.post("/server_info", None)["page_size"] == 64
    assert server.sparse_queries() == 0
    assert server.log.read_text().count("nsa_rocm runs exact attention") == 1


class OtherEnvironment(VllmServer):
    _python = os.environ.get("VLLM_PYTHON")


def test_sparse_decode_survives_page_reuse_and_is_vllms(
    serve_sglang, folder, model, encode, tmp_path
):
    settings = {"sparse": "decode", "budget": 128, "local": 1, "exact_below": 0}
    # 513 tokens: the last chunk is one token, which must not select.
    prompt = encode(LEDGER + " In other news,")[-513:]
    server = serve_sglang(
        folder, "--chunked-prefill-size=256", "--max-total-tokens=896", settings=settings
    )
    (first,) = complete(server, [prompt], 8)
    assert server.sparse_queries() >= 7
    for other in prompts(512, 512):  # together they need more pages than there are
        complete(server, [other], 1)
    ((again, cached),) = generate(server, [prompt], 8)
    assert cached == 0 and again.tokens == first.tokens
    assert again.logprobs == pytest.approx(first.logprobs, abs=1e-4)

    exact = reference_logprobs(model, first)[range(8), first.tokens]
    difference = (torch.tensor(first.logprobs) - exact).abs()
    assert difference[0] < 1e-3 and difference[1:].max() > 1e-2

    arguments = ["--attention-backend=nsa_rocm", "--dtype=float32", "--max-model-len=1024"]
    env = {"NSA_ROCM": json.dumps(settings), "VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    env |= {"PYTHONPATH": "", "OMP_NUM_THREADS": "1"}
    with OtherEnvironment(folder, arguments, tmp_path / "vllm.log", env) as vllm:
        (theirs,) = complete(vllm, [prompt], 8)
    assert first.tokens == theirs.tokens
    assert first.logprobs == pytest.approx(theirs.logprobs, abs=1e-3)
