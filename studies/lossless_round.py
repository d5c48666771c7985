"""Project the lossless mode's speed on a large model, from the measured time of a round.

    python studies/lossless_round.py TOKENS

The model has the shape of Llama-3.1-8B and random weights, so its own acceptance means nothing.
TOKENS is the mean number of tokens that a round gives on real weights.
"""

import sys
import tempfile
from pathlib import Path

from nsa_backend._tools.engines import VllmServer
from nsa_backend._tools.throughput.served import median_itl_ms

MODEL = Path(__file__).parents[1] / "serving_examples" / "llama-8b-shape"
REQUESTS, CONTEXT = 6, 65536
NEW_TOKENS = 640  # so that the first request is still decoding after the last one's prefill
ALWAYS_DRAFT = {"sparse": "lossless", "exact_below": 0}


def round_ms(server: VllmServer) -> float:
    """A message holds the tokens of one step, and nearly every step must have been a round."""
    time = median_itl_ms(server, NEW_TOKENS)
    rounds = server.metric("vllm:spec_decode_num_drafts_total")
    if rounds + server.draft_counts()[1] < 0.9 * REQUESTS * NEW_TOKENS:
        raise RuntimeError("too many steps were plain, so the median may not be a round's")
    return time


def main(tokens: float) -> None:
    capacity = VllmServer.capacity_arguments(REQUESTS, CONTEXT + NEW_TOKENS)
    arguments = ["--load-format=dummy", "--skip-tokenizer-init", *capacity]
    log = Path(tempfile.mkdtemp(prefix="nsa-rocm-")) / "server.log"
    with VllmServer(str(MODEL), arguments, log, backend=VllmServer.baseline) as server:
        step = median_itl_ms(server, new_tokens=200)
    with VllmServer(str(MODEL), arguments, log, backend=ALWAYS_DRAFT) as server:
        round_ = round_ms(server)
    print(f"step {step:.1f} ms, round {round_:.1f} ms, projection {tokens * step / round_:.2f}x")


if __name__ == "__main__":
    main(float(sys.argv[1]))
