"""`throughput --served`: the inter-token latency (ITL) of six long requests, in either engine.

The model has the shape of Llama-3.1-8B and random weights. It needs 80 GB.
"""

import itertools
import statistics
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from nsa_backend._tools.engines import Server, ServerError
from nsa_backend._tools.output import show, write_json
from nsa_backend._tools.runs import measure_each

from .points import Point
from .prompts import random_prompts
from .report import Report, Row

_MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "dtype": "bfloat16",
}
_POINT = Point(input_tokens=65536, output_tokens=200, concurrency=6, requests=6)
_SETTINGS = {"exact": {"sparse": "off"}, "sparse": {"sparse": "decode"}}


def _token_times(server: Server, new_tokens: int, prompt: list[int]) -> list[float]:
    with server.stream(prompt, new_tokens) as response:
        lines = response.iter_lines(chunk_size=None)  # each as soon as it arrives
        return [time.perf_counter() for line in lines if line.startswith(b"data: {")]


def decoding_gaps(server: Server, new_tokens: int, prompts: Sequence[list[int]]) -> list[float]:
    """The seconds between tokens, while every request is decoding and none is in prefill."""
    with ThreadPoolExecutor(len(prompts)) as pool:
        streams = list(pool.map(partial(_token_times, server, new_tokens), prompts))
    begin, end = max(times[0] for times in streams), min(times[-1] for times in streams)
    pairs = [pair for times in streams for pair in itertools.pairwise(times)]
    gaps = [later - earlier for earlier, later in pairs if begin <= earlier and later <= end]
    if not gaps:
        raise ServerError(f"the cache does not hold {len(prompts)} requests at once")
    return gaps


def median_itl_ms(server: Server, new_tokens: int, prompts: Sequence[list[int]]) -> float:
    return 1000 * statistics.median(decoding_gaps(server, new_tokens, prompts))


def compare(engine: type[Server], baselines: Sequence[str], arguments: list[str]) -> int:
    """Time each baseline, exact attention and sparse decode. Return 1 if any failed."""
    if odd := [name for name in baselines if name in _SETTINGS or not name.isidentifier()]:
        raise ValueError(f"{odd[0]!r} is not the name of one of the engine's own backends")
    backends = dict.fromkeys(baselines or [engine.baseline]) | _SETTINGS
    capacity = engine.capacity_arguments(_POINT.requests, _POINT.length)
    arguments = ["--load-format=dummy", "--skip-tokenizer-init", *capacity, *arguments]
    folder = Path(tempfile.mkdtemp(prefix="nsa-rocm-"))
    write_json(folder / "config.json", _MODEL)
    report = Report(str(folder), arguments, backends, env=engine.env_for(backends))

    def start(name: str) -> Server:
        log = folder / f"{name}.log"
        return engine(report.model, arguments, log, report.env, backends[name] or name)

    def measure(name: str, server: Server) -> None:
        itl = median_itl_ms(server, _POINT.output_tokens, random_prompts(100_000, _POINT))
        report.rows.append(Row.of(name, _POINT, server.counts(), between_tokens_ms=itl))

    try:
        measure_each(backends, start, measure, report.fail)
    finally:
        if report.rows:
            show(report.format_table())
    if not report.rows:
        raise ServerError("no backend could be timed")
    return int(bool(report.errors))
