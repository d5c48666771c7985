"""The inter-token latency (ITL) of 32 requests on one prefix of 32k, each with 1k of its own.

The model has the shape of Llama-3.1-8B and random weights. Arguments go to both servers.
"""

import random
import sys
import tempfile
from pathlib import Path

from nsa_backend._tools.engines import VllmServer
from nsa_backend._tools.harness.cases import K
from nsa_backend._tools.throughput.served import median_itl_ms

MODEL = Path(__file__).parents[1] / "serving_examples" / "llama-8b-shape"
ARGUMENTS = ["--load-format=dummy", "--skip-tokenizer-init", "--max-num-seqs=32"]
ARGUMENTS += [f"--max-model-len={36 * K}"]


def prompts_on_a_cached_prefix(server: VllmServer, requests: int) -> list[list[int]]:
    draw, tokens = random.Random(0), range(100_000)
    prefix = draw.choices(tokens, k=32 * K)
    server.post("/v1/completions", {"prompt": prefix, "max_tokens": 1})
    return [prefix + draw.choices(tokens, k=K) for _ in range(requests)]


def itl_ms(server: VllmServer) -> float:
    return median_itl_ms(server, 200, prompts_on_a_cached_prefix(server, 32))


def main() -> None:
    log, times = Path(tempfile.mkdtemp(prefix="nsa-rocm-")) / "server.log", []
    for backend in VllmServer.baseline, {}:
        with VllmServer(str(MODEL), ARGUMENTS + sys.argv[1:], log, backend=backend) as server:
            times.append(itl_ms(server))
    print(f"baseline {times[0]:.2f} ms, ours {times[1]:.2f} ms, {times[0] / times[1]:.2f}x")


if __name__ == "__main__":
    main()
