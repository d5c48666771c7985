"""Three minutes of varied requests on a GPU server, some of which hang up."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from support.models import complete, prompts

PROBE = "--worker-extension-cls=support.worker_probe.Probe"
_TESTS = os.path.dirname(os.path.dirname(__file__))
PROBE_ENV = {"PYTHONPATH": os.pathsep.join([_TESTS, os.getenv("PYTHONPATH", "")])}
_CLIENTS = 17


def assert_withstands_load(server, samplings=({},)):
    """No error, no compilation and no growth in memory. The server must have `PROBE`."""
    start_up = server.log.read_text()
    assert "JIT monitor activated" in start_up
    documents = prompts(33000, 33000)

    def client(seed, deadline):
        draw, finished = random.Random(seed), 0
        while time.monotonic() < deadline:
            prompt = draw.choice(documents)[: draw.choice([0, 17, 600, 5000, 32769])]
            prompt += prompts(draw.choice([1, 3, 70, 3000]), seed=draw.random())[0]
            if draw.random() < 0.25:
                with server.stream(prompt, 2000) as response:
                    next(response.iter_lines())  # and hang up
            else:
                (answer,) = complete(
                    server, [prompt], draw.randint(1, 60), **draw.choice(samplings)
                )
                assert torch.tensor(answer.logprobs).isfinite().all()
                finished += 1
        return finished

    def load(seconds):
        """The requests that finished, and the worker's memory once it is idle again."""
        deadlines = [time.monotonic() + seconds] * _CLIENTS
        with ThreadPoolExecutor(_CLIENTS) as pool:
            finished = sum(pool.map(client, range(seconds, seconds + _CLIENTS), deadlines))
        complete(server, prompts(1), 2)
        return finished, server.post("/collective_rpc", {"method": "memory_bytes"})["results"][0]

    (_, early), (finished, late) = load(45), load(135)
    print(f"memory {early} after 45 s, and {late} after {finished} more requests")
    assert finished > 100 and server.sparse_queries() > 1000
    assert server.metric("vllm:prefix_cache_hits_total") > 0
    assert all(late[kind] <= 1.02 * early[kind] for kind in early)
    lines = server.log.read_text().removeprefix(start_up).splitlines()
    assert not [line for line in lines if "ERROR" in line or "JIT compilation during" in line]
