"""One test of requests that ask for exact attention, for both engines."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from nsa_backend._tools.engines import ServerError, SglangServer
from support.models import assert_greedy, complete, prompts, reference_logprobs

SETTINGS = {"sparse": "all", "budget": 256, "local": 64, "prefill_budget": 64}
SETTINGS |= {"exact_below": 0, "exact_layers": 0}


def assert_exact_requests_are_exact(server, model, field, beside=100):
    """The server has `SETTINGS` and chunks of 384. `field` holds a request's extra options.

    A sparse request of `beside` tokens must outlast the exact one.
    """

    def ask(prompt, count, value):
        return complete(server, [prompt], count, **{field: {"nsa_rocm_exact": value}})

    (prompt,) = prompts(720)
    (sparse,) = ask(prompt, 4, False)
    truth = reference_logprobs(model, sparse)[range(4), sparse.tokens]
    assert (torch.tensor(sparse.logprobs) - truth).abs().min() > 1e-3

    before = server.sparse_queries()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(complete, server, [prompt], beside)
        while server.sparse_queries() == before and not running.done():
            time.sleep(0.01)
        exact = ask(prompt, 8, True)  # whose prefix the cache holds, as sparse prefill wrote it
        assert not running.done()
    assert_greedy(model, exact)
    assert running.result()[0].logprobs[:4] == pytest.approx(sparse.logprobs, abs=1e-4)
    assert server.sparse_queries() - before == beside - 1

    for value in "true", 2, [1]:
        with pytest.raises(ServerError, match="nsa_rocm_exact must be true or false") as refusal:
            ask(prompt, 1, value)
        assert "400" in str(refusal.value)
    with pytest.raises(ServerError, match="nsa_rocm_exakt is not an option"):
        complete(server, [prompt], 1, **{field: {"nsa_rocm_exakt": True}})
    assert_greedy(model, ask(prompt, 2, True))


def prompt_scores(server, prompt, **options):
    """The logprob of each token after the first."""
    if isinstance(server, SglangServer):
        body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 1}}
        reply = server.post("/generate", body | {"return_logprob": True, "logprob_start_len": 0})
        return [entry[0] for entry in reply["meta_info"]["input_token_logprobs"][1:]]
    body = {"prompt": prompt, "max_tokens": 1, "return_tokens_as_token_ids": True}
    (choice,) = server.post("/v1/completions", body | (options or {"prompt_logprobs": 0}))[
        "choices"
    ]
    if options:
        return choice["logprobs"]["token_logprobs"][1 : len(prompt)]
    return [next(iter(entry.values()))["logprob"] for entry in choice["prompt_logprobs"][1:]]


@torch.no_grad()
def assert_scoring_is_exact(server, model, **options):
    """The server has `SETTINGS`. Its prefix cache first gets what sparse prefill computes."""
    (prompt,) = prompts(720, seed=1)
    (sparse,) = complete(server, [prompt], 1)
    assert abs(sparse.logprobs[0] - reference_logprobs(model, sparse)[0, sparse.tokens[0]]) > 1e-3
    tokens = torch.tensor(prompt, device=model.device)
    truth = model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
    scores = torch.tensor(prompt_scores(server, prompt, **options))
    torch.testing.assert_close(scores, truth.cpu(), atol=1e-3, rtol=0)
