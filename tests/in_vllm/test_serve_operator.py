"""What an operator sees and steers in a real server: metrics, the log, and exact requests."""

import json
import re

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from in_vllm.test_serve_lossless import save_tokenizer
from nsa_backend._tools.engines import ServerError
from support import exact_requests, metrics
from support.models import assert_greedy, checkpoint, complete, prompts

pytestmark = [pytest.mark.engine, pytest.mark.host]

ARGUMENTS = ["--dtype=float32", "--skip-tokenizer-init", "--kv-cache-memory-bytes=16M"]
ARGUMENTS += ["--max-model-len=1024", "--max-num-batched-tokens=384"]
WITH_TOKENIZER = [word for word in ARGUMENTS if word != "--skip-tokenizer-init"]
AS_DEPLOYED = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn", "VLLM_SERVER_DEV_MODE": "0"}


def capacity(server):
    return int(re.search(r"KV cache size: ([\d,]+)", server.log.read_text())[1].replace(",", ""))


def fingerprint(server):
    return server.post("/v1/completions", {"prompt": [5], "max_tokens": 1})["system_fingerprint"]


def test_an_exact_request_on_a_sparse_server(serve, tmp_path):
    model = checkpoint(tmp_path, "qwen3")
    server = serve(tmp_path, *ARGUMENTS, settings=exact_requests.SETTINGS)
    exact_requests.assert_exact_requests_are_exact(server, model, "vllm_xargs")
    with pytest.raises(ServerError, match=r"must be true or false.*\[400\]"):
        complete(server, prompts(5), 1, stream=True, vllm_xargs={"nsa_rocm_exact": "yes"})
    exact_requests.assert_scoring_is_exact(server, model)


@pytest.fixture
def chat_server(serve, tmp_path):
    """A sparse server that has a tokenizer, with its model."""
    model = checkpoint(tmp_path, "qwen3")
    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(512)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    template = "--chat-template={{ messages[-1].content }}", "--chat-template-content-format=string"
    return serve(tmp_path, *WITH_TOKENIZER, *template, settings=exact_requests.SETTINGS), model


def test_every_route_that_takes_the_option_honours_it(chat_server, tmp_path):
    server, model = chat_server
    exact_requests.assert_scoring_is_exact(server, model, echo=True, logprobs=0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    beams = {"use_beam_search": True, "n": 2, "max_tokens": 2}
    routes = {
        "/v1/completions": lambda text: {"prompt": text, **beams},
        "/v1/chat/completions": lambda text: {"messages": said(text), **beams},
        "/v1/responses": lambda text: {"input": text, "max_output_tokens": 2},
        "/v1/messages": lambda text: {"messages": said(text), "max_tokens": 2},
    }
    for seed, (route, body_for) in enumerate(routes.items(), 2):
        body = body_for(tokenizer.decode(prompts(720, seed=seed)[0])) | {"model": str(tmp_path)}
        for is_exact in True, False:
            before = server.sparse_queries()
            server.post(route, body | {"vllm_xargs": {"nsa_rocm_exact": is_exact}})
            assert (server.sparse_queries() == before) == is_exact, route
        with pytest.raises(ServerError, match=r"must be true or false.*\[400\]"):
            server.post(route, body | {"vllm_xargs": {"nsa_rocm_exact": "yes"}})


def said(text):
    return [{"role": "user", "content": text}]


def test_pooling_is_exact(serve, tmp_path):
    model = checkpoint(tmp_path, "qwen3")
    pooling = "--runner=pooling", "--convert=embed", '--pooler-config={"pooling_type": "LAST"}'
    save_tokenizer(tmp_path)
    server = serve(tmp_path, *WITH_TOKENIZER, *pooling, settings=exact_requests.SETTINGS)
    assert "pooling is always exact" in server.log.read_text()
    (prompt,) = prompts(720)
    (reply,) = server.post("/v1/embeddings", {"input": prompt})["data"]
    last = model.model(torch.tensor([prompt])).last_hidden_state[0, -1].detach()
    torch.testing.assert_close(torch.tensor(reply["embedding"]), last / last.norm())


def test_the_rust_frontend_spares_a_request_and_survives_a_bad_one(serve, tmp_path):
    """It runs none of our code, so the engine must salt and check for itself."""
    checkpoint(tmp_path, "qwen3")
    save_tokenizer(tmp_path)
    arguments = *WITH_TOKENIZER, "--enable-prompt-tokens-details"
    env, settings = AS_DEPLOYED | {"VLLM_USE_RUST_FRONTEND": "1"}, exact_requests.SETTINGS
    server = serve(tmp_path, *arguments, settings=settings, env=env)
    assert "metrics need the Python frontend" in server.log.read_text()

    def cached(value):
        body = {"model": str(tmp_path), "prompt": prompts(130)[0], "max_tokens": 1}
        reply = server.post("/v1/completions", body | {"vllm_xargs": {"nsa_rocm_exact": value}})
        return (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)

    with pytest.raises(ServerError, match=r"must be true or false.*\[400\]"):
        cached("yes")
    assert [cached(value) for value in (False, False, True, True)] == [0, 128, 0, 128]


@pytest.mark.parametrize(
    ("arguments", "env", "exact_layers"),
    [
        ([], {}, 0),
        pytest.param(["--tensor-parallel-size=2"], AS_DEPLOYED, 0, marks=pytest.mark.sweep),
        (["--pipeline-parallel-size=2"], {}, 1),
        pytest.param(["--data-parallel-size=2"], AS_DEPLOYED, 0, marks=pytest.mark.sweep),
    ],
    ids=["one-worker", "tensor-parallel", "a-stage-with-no-sparse-layer", "two-api-processes"],
)
def test_the_metrics_are_the_counts(serve, tmp_path, arguments, env, exact_layers):
    checkpoint(tmp_path, "qwen3")
    settings = metrics.SETTINGS | {"exact_layers": exact_layers}
    server = serve(tmp_path, *ARGUMENTS, *arguments, settings=settings, env=env)
    metrics.assert_metrics_are_the_counts(
        server, "vllm_xargs", 4, 2 - exact_layers, has_statistics=env is not AS_DEPLOYED
    )


def test_a_server_says_what_really_runs(serve, tmp_path):
    model = checkpoint(tmp_path, "qwen3")
    settings = {"sparse": "decode", "budget": 512, "exact_below": 0, "exact_layers": 1}
    exact = serve(tmp_path, *ARGUMENTS)
    by_flag = serve(tmp_path, *ARGUMENTS, settings=settings)
    by_variable = serve(tmp_path, *ARGUMENTS, env={"NSA_ROCM": json.dumps(settings)})
    assert fingerprint(exact) != fingerprint(by_variable) == fingerprint(by_flag)

    log = by_flag.log.read_text()
    assert re.search(r"at contexts of 513 tokens or more.* in layer 1, counted from 0", log)
    cost = int(re.search(r"summaries cost (\d+) of every 1000 tokens", log)[1])
    assert capacity(by_flag) == pytest.approx(capacity(exact) * (1 - cost / 1000), rel=0.005)

    idle = serve(tmp_path, *ARGUMENTS, settings={"sparse": "decode"})
    assert "nothing can select: that takes a context of 8192" in idle.log.read_text()
    assert capacity(idle) == capacity(exact) > capacity(by_flag)
    assert_greedy(model, complete(idle, prompts(70), 2, vllm_xargs={"nsa_rocm_exact": True}))


def test_bad_settings_stop_a_server_before_its_engine_starts(serve, tmp_path):
    server = serve(tmp_path, *ARGUMENTS, settings={"sparse": "decod"}, wait=False)
    assert server.process.wait() != 0
    log = server.log.read_text()
    assert "Invalid enum value 'decod'" in log.splitlines()[-1] and "EngineCore" not in log
