"""A real `vllm serve` process with real weights, on the CPU, against transformers."""

import json
import os
import subprocess
import sys

import pytest
import torch
import transformers

from conftest import SPAWN
from support.examples import FOLDER
from support.models import assert_greedy, complete, reference_logprobs

pytestmark = [pytest.mark.engine, pytest.mark.host]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ARGUMENTS = ["--dtype=float32", "--max-num-batched-tokens=256", "--max-model-len=2048"]
LEDGER = " ".join(f"Crate {n} holds {n * 37 % 101} lemons." for n in range(56))


@pytest.fixture(scope="module")
def model():
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


@pytest.fixture(scope="module")
def encode():
    return transformers.AutoTokenizer.from_pretrained(MODEL).encode


@pytest.mark.parametrize(
    "settings",
    [None, {"sparse": "decode", "budget": 1984, "exact_below": 0, "exact_layers": 0}],
    ids=["exact", "budget-covers-the-context"],
)
def test_greedy_output_equals_transformers(serve, model, encode, settings):
    example = "sparse_decode.sh" if settings else "exact_mi300x.sh"
    server = serve(MODEL, *ARGUMENTS, settings=settings, example=example)
    assert_greedy(model, complete(server, [encode("The capital of France is")], 8))

    chunked = encode(LEDGER + " Crate 7 holds")
    assert len(chunked) > 2 * 256
    assert_greedy(model, complete(server, [chunked], 8))

    assert server.metric("vllm:prefix_cache_hits_total") == 0
    assert_greedy(model, complete(server, [encode(LEDGER + " So crate 41 holds")], 8))
    assert server.metric("vllm:prefix_cache_hits_total") >= 512

    batch = ["def fibonacci(n):", LEDGER[900:], "Water boils at", "One"]
    assert_greedy(model, complete(server, [encode(text) for text in batch], 8))

    assert server.sparse_queries() == 0
    log = server.log.read_text()
    assert "NO GPU FOUND" in log
    assert log.count("nsa_rocm runs " + ("sparse decode" if settings else "exact attention")) == 1


def test_a_small_budget_selects(serve, model, encode):
    settings = {"sparse": "decode", "budget": 128, "local": 1, "exact_below": 0}
    server = serve(MODEL, *ARGUMENTS, env={"NSA_ROCM": json.dumps(settings)})
    # 513 tokens: the last chunk is one token, which must not select.
    prompt = encode(LEDGER + " In other news,")[-513:]
    (completion,) = complete(server, [prompt], 8)
    assert server.sparse_queries() == 7

    exact = reference_logprobs(model, completion)[range(8), completion.tokens]
    difference = (torch.tensor(completion.logprobs) - exact).abs()
    assert difference[0] < 1e-3 < difference[1:].max()


def test_the_readme_command_answers_a_chat(serve, tmp_path):
    server = serve(MODEL, env=SPAWN)
    question = {"role": "user", "content": "What is the capital of France?"}
    body = {"messages": [question], "max_tokens": 12, "temperature": 0.2, "top_p": 0.5, "seed": 0}
    assert "Paris" in server.post("/v1/chat/completions", body)["choices"][0]["message"]["content"]

    (document := tmp_path / "note.txt").write_text("My cat is called Biscuit.")
    client = [sys.executable, FOLDER / "client.py", "What is the cat called?", "--max-tokens=12"]
    client += ["--document", document, "--url", server.url]
    env = os.environ | {"no_proxy": "127.0.0.1"}
    assert "Biscuit" in subprocess.check_output(client, env=env, text=True)
