"""The time of a step that verifies 4 tokens for each of 16 requests of 128k.

The model has random weights, an MTP head, and two of the ten groups of layers of Qwen3.5-35B-A3B,
with a dense MLP in the place of the experts. Arguments go to every server.
"""

import random
import sys
import tempfile
from pathlib import Path

from nsa_backend._tools.engines import VllmServer
from nsa_backend._tools.engines.server import Backend
from nsa_backend._tools.harness.cases import K
from nsa_backend._tools.output import write_json
from nsa_backend._tools.throughput.served import median_itl_ms

REQUESTS, CONTEXT, NEW = 16, 128 * K, 5 * K  # enough that the first outlasts the last one's prefill
MODEL = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "hidden_size": 2048,
    "intermediate_size": 4608,
    "num_hidden_layers": 8,
    "layer_types": 2 * [*3 * ["linear_attention"], "full_attention"],
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "mtp_num_hidden_layers": 1,
    "vocab_size": 32 * K,
    "max_position_embeddings": 256 * K,
    "dtype": "bfloat16",
}
ARGUMENTS = ["--load-format=dummy", "--skip-tokenizer-init", "--no-enable-prefix-caching"]
ARGUMENTS += [f"--max-num-seqs={REQUESTS}", f"--max-model-len={CONTEXT + NEW}"]
ARGUMENTS += ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 3}']
BACKENDS: dict[str, Backend] = {
    VllmServer.baseline: VllmServer.baseline,
    "TRITON_ATTN": "TRITON_ATTN",
    "exact": {},
    "lossless": {"sparse": "lossless"},
    "sparse": {"sparse": "decode", "exact_layers": 0},
}


def random_prompts() -> list[list[int]]:
    draw = random.Random(0)
    return [draw.choices(range(32 * K), k=CONTEXT) for _ in range(REQUESTS)]


def main() -> None:
    folder = Path(tempfile.mkdtemp(prefix="nsa-rocm-"))
    write_json(folder / "config.json", MODEL)
    for name, backend in BACKENDS.items():
        log = folder / f"{name}.log"
        with VllmServer(str(folder), ARGUMENTS + sys.argv[1:], log, backend=backend) as server:
            print(f"{name}: {median_itl_ms(server, NEW, random_prompts()):.2f} ms", flush=True)


if __name__ == "__main__":
    main()
