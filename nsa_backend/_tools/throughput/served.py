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
from nsa_backend._tools.output import note, print_table, write_json

from .report import failure_cell, selection_remarks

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
    engine: type[Server], baselines: Sequence[str], arguments: list[str], logs: Path | None = None
) -> int:
    """Print a row for each baseline, for exact attention and for sparse decode, as each is timed.

    Ratios are to the first that runs. Returns 1 if any failed.
    """
    if odd := [name for name in baselines if name in _SETTINGS or not name.isidentifier()]:
        raise ValueError(f"{odd[0]!r} is not the name of one of the engine's own backends")
    names = [*dict.fromkeys(baselines or [engine.baseline]), *_SETTINGS]
    capacity = engine.capacity_arguments(_REQUESTS, _CONTEXT + _NEW_TOKENS)
    arguments = ["--load-format=dummy", "--skip-tokenizer-init", *capacity, *arguments]
    folder, times = Path(tempfile.mkdtemp(prefix="nsa-rocm-")), []
    write_json(folder / "config.json", _MODEL)
    columns = [f"<{max(12, *map(len, names))}", ">8", ">6"]
    for variable, value in (env := engine.env_for(names)).items():
        note(f"Every server has {variable}={value}.")
    for name in names:
        log, backend = (logs or folder) / f"{name}.log", _SETTINGS.get(name, name)
        try:
            with (
                signals_as_interrupts(),
                engine(str(folder), arguments, log, env, backend) as server,
            ):
                itl, counts = median_itl_ms(server, _NEW_TOKENS), server.counts()
        except ServerError as error:
            print_table([[name, failure_cell(error)]], columns[:1])
            continue
        times.append(itl)
        cells = f"{itl:.2f} ms", f"{times[0] / itl:.2f}x"
        remarks = [f"{counts.sparse_queries} sparse queries"]
        remarks += selection_remarks(counts.read_share, counts.guarded_share)
        print_table([[name, *cells, " ".join(remarks)]], columns)
    if not times:
        raise ServerError("no backend could be timed")
    return int(len(times) < len(names))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=ENGINES, default="vllm", help="default: %(default)s")
    parser.add_argument("--peer", help="the baseline (default: that of `throughput --served`)")
    parser.add_argument("--logs", type=Path, help="a folder for the servers' logs")
    options, arguments = parser.parse_known_args()
    baselines = [options.peer] if options.peer else []
    return compare(ENGINES[options.engine], baselines, arguments, options.logs)
