"""Put load on a server, and sum up its latency and throughput."""

import os
import statistics
import subprocess
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from nsa_backend._tools.engines import ServerError, VllmServer
from nsa_backend._tools.engines.server import PRIVATE

from .points import Point
from .prompts import Prompts
from .report import Row

_COMMAND = sys.executable, "-u", "-m", "nsa_vllm._tools.load_generator"
_NO_PROXY = {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}


class LoadGenerator:
    """The client of `vllm bench serve`, in one process for a whole sweep, to import vLLM once."""

    def __init__(self, prompts: Prompts, log: Path) -> None:
        self._prompts, self._log = prompts, log
        self._pipe, theirs = Pipe()
        with theirs, log.open("w") as output:
            self._process = subprocess.Popen(
                [*_COMMAND, str(theirs.fileno())],
                env={**os.environ, **PRIVATE, **_NO_PROXY},
                stdout=output,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
            )

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    @cached_property
    def machine(self) -> dict[str, Any]:
        """The device's name and the packages' versions. Read it before the first run."""
        return self._answer()

    def run(self, server: VllmServer, point: Point) -> dict[str, Any]:
        """Send a point's requests, and return the detailed result of `vllm bench serve`."""
        model = server.post("/v1/models", None)["data"][0]["id"]
        return self._answer(server.url, server.headers, model, self._prompts(point), vars(point))

    def _answer(self, *job: object) -> dict[str, Any]:
        try:
            if job:
                self._pipe.send(job)
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            raise ChildProcessError(f"the load generator stopped: see {self._log}") from None


def decode_rate(progress: Sequence[Sequence[tuple[float, int]]], concurrency: int) -> float | None:
    """Tokens a second, over the spans in which every request in flight is past its prompt.

    `progress` holds, for each request, the time of each message and its count of tokens so far.
    """
    # Each is a time, the change in the requests that are decoding, and new tokens.
    events: list[tuple[float, int, int]] = []
    for messages in filter(lambda messages: len(messages) > 1, progress):
        events += (messages[0][0], 1, 0), (messages[-1][0], -1, 0)
        events += ((time, 0, now - before) for (_, before), (time, now) in pairwise(messages))
    events.sort(key=lambda event: (event[0], event[1] != 0))
    decoding, seconds, tokens = 0, 0.0, 0
    for (earlier, change, _), (later, _, new) in pairwise(events):
        decoding += change
        if decoding == concurrency:
            seconds, tokens = seconds + later - earlier, tokens + new
    return tokens / seconds if seconds else None


def summarise(point: Point, result: Mapping[str, Any], log: Path) -> dict[str, Any]:
    """Reduce a result to its median TTFT, its median ITL and its two rates of output.

    Raises unless every request ran in full, since one that did less would look fast.
    """
    if failed := result["failed"]:
        cause = next(filter(None, result["errors"]), "no cause given").strip().splitlines()[-1]
        raise ServerError(f"{failed} of {point.requests} requests failed: {cause} (see {log})")
    for kind, asked in ("input", point.input_tokens), ("output", point.output_tokens):
        if (lengths := set(result[f"{kind}_lens"])) != {asked}:
            raise ServerError(
                f"requests had {sorted(lengths)} {kind} tokens, not {asked} (see {log})"
            )
    itls = [itl for request in result["itls"] for itl in request]
    return {
        "first_token_ms": 1000 * statistics.median(result["ttfts"]),
        "between_tokens_ms": 1000 * statistics.median(itls) if itls else None,
        "output_tokens_per_second": result["output_throughput"],
        "decode_tokens_per_second": decode_rate(result["progress"], point.concurrency),
    }


def time_point(load: LoadGenerator, backend: str, server: VllmServer, point: Point) -> Row:
    """Warm up and then time a point. The counters leave out the warm-up."""
    summarise(point.warm_up(), load.run(server, point.warm_up()), server.log)
    before = server.counts_and_metrics()
    figures = summarise(point, load.run(server, point), server.log)
    return Row.of(backend, point, server.counts_and_metrics().since(before), **figures)
