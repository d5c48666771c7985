"""The inter-token latency (ITL) of a served model shaped like Llama-3.1-8B, backend by backend.

It times six long requests while all are decoding, in either engine. The weights are random. It
needs 80 GB. Arguments that it does not know go to every server.
"""

import argparse
import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from nsa_backend._tools.engines import ENGINES, Server, ServerError
from nsa_backend._tools.engines.server import signals_as_interrupts
from nsa_backend._tools.output import print_table, write_json

from .report import guard_remarks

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
_REQUESTS, _CONTEXT, _NEW_TOKENS = 6, 65536, 200
_SETTINGS = {"exact": {}, "sparse": {"sparse": "decode"}}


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


def median_itl_ms(server: Server, new_tokens: int, prompts: Sequence[list[int]] = ()) -> float:
    """The median of `decoding_gaps`, by default for the benchmark's own prompts."""
    draws = map(random.Random, range(_REQUESTS))
    prompts = prompts or [draw.choices(range(100_000), k=_CONTEXT) for draw in draws]
    return 1000 * statistics.median(decoding_gaps(server, new_tokens, prompts))


def compare(
    engine: type[Server], baseline: str | None, arguments: list[str], logs: Path | None = None
) -> None:
    """Print a row for the baseline, for exact attention and for sparse decode, as each is timed."""
    baseline = baseline or engine.baseline
    capacity = engine.capacity_arguments(_REQUESTS, _CONTEXT + _NEW_TOKENS)
    arguments = ["--load-format=dummy", "--skip-tokenizer-init", *capacity, *arguments]
    folder, itl = Path(tempfile.mkdtemp(prefix="nsa-rocm-")), {}
    write_json(folder / "config.json", _MODEL)
    for name in baseline, *_SETTINGS:
        log, backend = (logs or folder) / f"{name}.log", _SETTINGS.get(name, name)
        with (
            signals_as_interrupts(),
            engine(str(folder), arguments, log, backend=backend) as server,
        ):
            itl[name], counts = median_itl_ms(server, _NEW_TOKENS), server.counts()
        cells = f"{itl[name]:.2f} ms", f"{itl[baseline] / itl[name]:.2f}x"
        remarks = f"{counts.sparse_queries} sparse queries", *guard_remarks(counts.guarded_share)
        print_table([[name, *cells, " ".join(remarks)]], ["<12", ">8", ">6"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=ENGINES, default="vllm", help="default: %(default)s")
    parser.add_argument("--peer", help="the baseline (default: vLLM's FLASH_ATTN, SGLang's triton)")
    parser.add_argument("--logs", type=Path, help="a folder for the servers' logs")
    options, arguments = parser.parse_known_args()
    compare(ENGINES[options.engine], options.peer, arguments, options.logs)
