"""The time between tokens of a served model with the shape of Llama-3.1-8B, backend by backend.

Run it as `python -m nsa_backend._tools.served`. The weights are random. It needs 80 GB.
"""

import argparse
import itertools
import json
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from .._server import Server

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
_OURS = ["--attention-backend", "nsa_rocm"]


def _token_times(server: Server, seed: int) -> list[float]:
    prompt = random.Random(seed).choices(range(100_000), k=_CONTEXT)
    body = {"prompt": prompt, "max_tokens": _NEW_TOKENS, "temperature": 0, "ignore_eos": True}
    with server.open("/v1/completions", body | {"stream": True, "return_token_ids": True}) as lines:
        return [time.perf_counter() for line in lines if line.startswith(b"data: {")]


def _median_milliseconds(server: Server) -> float:
    """Over the span in which every request is generating."""
    with ThreadPoolExecutor(_REQUESTS) as pool:
        streams = list(pool.map(partial(_token_times, server), range(_REQUESTS)))
    begin, end = max(times[0] for times in streams), min(times[-1] for times in streams)
    pairs = [pair for times in streams for pair in itertools.pairwise(times)]
    gaps = [later - earlier for earlier, later in pairs if begin <= earlier and later <= end]
    if not gaps:
        raise RuntimeError(f"the cache does not hold {_REQUESTS} requests at once")
    return 1000 * statistics.median(gaps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", default="FLASH_ATTN", help="default: %(default)s")
    parser.add_argument("--logs", type=Path, help="a folder for the servers' logs")
    options = parser.parse_args()
    backends = {
        options.peer: ["--attention-backend", options.peer],
        "exact": _OURS,
        "sparse": [*_OURS, "--additional-config", '{"nsa_rocm": {"sparse": "decode"}}'],
    }
    common = ["--load-format=dummy", "--skip-tokenizer-init", f"--max-num-seqs={_REQUESTS}"]
    common += [f"--max-model-len={_CONTEXT + _NEW_TOKENS}", "--gpu-memory-utilization=0.95"]
    folder = Path(tempfile.mkdtemp(prefix="nsa-rocm-"))
    (folder / "config.json").write_text(json.dumps(_MODEL))
    times = {}
    for name, arguments in backends.items():
        log = (options.logs or folder) / f"{name}.log"
        with Server(str(folder), common + arguments, log) as server:
            times[name] = _median_milliseconds(server)
            ratio, count = times[options.peer] / times[name], server.sparse_queries()
        print(f"{name:12}{times[name]:7.2f} ms{ratio:7.2f}x  {count} sparse queries", flush=True)


if __name__ == "__main__":
    main()
