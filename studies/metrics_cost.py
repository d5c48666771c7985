"""What the metrics add to a step of sparse decode: counting in the kernels, and taking readings.

The model has the shape of Llama-3.1-8B and random weights. Arguments go to the server.
"""

import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

import torch

from nsa_backend import SparseConfig
from nsa_backend._serving import PERIOD
from nsa_backend._tools.engines import VllmServer
from nsa_backend._tools.harness import measure
from nsa_backend._tools.harness.cases import Case, K, Problem, decodes
from nsa_backend._tools.harness.ours import Ours
from nsa_backend._tools.throughput.served import decoding_gaps
from served_prefix import ARGUMENTS, MODEL, prompts_on_a_cached_prefix

REQUESTS, LAYERS = 8, 32
HURRIED_PERIOD = 0.05  # readings come this often, so that their cost stands out from the noise


def counting_microseconds(requests: int, context: int) -> tuple[float, float]:
    """The time of one layer's attention with no counters, and what the counters add to it."""
    case = Case("", decodes(requests, context), sparse=SparseConfig(), like_model=True)
    ours = Ours(problem := Problem(case, torch.device("cuda", 0)))
    counters = problem.seq_lens.new_zeros(len(ours.method.counters), dtype=torch.int64)
    run = partial(ours.plan().run, problem.new_output(), problem.q, ours.view, problem.score_mod)
    times = measure.median_microseconds({"plain": run, "counting": partial(run, counters)}, 201)
    return times["plain"], times["counting"] - times["plain"]


def mean_itl_ms(server: VllmServer, hurried: bool) -> tuple[float, float]:
    """The mean ITL, and the readings a second that were taken beyond the server's own."""
    prompts, readings = prompts_on_a_cached_prefix(server, REQUESTS), 0
    with ThreadPoolExecutor() as pool:
        start, gaps = time.perf_counter(), pool.submit(decoding_gaps, server, 300, prompts)
        while wait([gaps], HURRIED_PERIOD).not_done:
            if hurried:
                server.post("/collective_rpc", {"method": "nsa_rocm_take_reading"})
                readings += 1
    return 1000 * statistics.mean(gaps.result()), readings / (time.perf_counter() - start)


def report(server: VllmServer) -> None:
    mean_itl_ms(server, hurried=True)  # to warm up
    (usual, _), (hurried, rate) = (mean_itl_ms(server, each) for each in (False, True))
    print(f"ITL {usual:.3f} ms, and {hurried:.3f} ms with {rate:.1f} more readings a second")
    print(f"a reading in {PERIOD:g} s adds {(1 - usual / hurried) / rate / PERIOD:.3%}")
    for requests, context in (REQUESTS, 33 * K), (1, 128 * K), (64, 16 * K):
        plain, added = counting_microseconds(requests, context)
        print(
            f"{requests} x {context // K}k: counting adds {added:.2f} µs to a layer's {plain:.1f}"
        )
        if requests == REQUESTS:
            print(f"in {LAYERS} layers, that is {added * LAYERS / 1000 / usual:.2%} of the ITL")


def main() -> None:
    log = Path(tempfile.mkdtemp(prefix="nsa-rocm-")) / "server.log"
    arguments = [*ARGUMENTS, "--kv-cache-memory-bytes=7G", *sys.argv[1:]]
    with VllmServer(str(MODEL), arguments, log, backend={"sparse": "decode"}) as server:
        report(server)


if __name__ == "__main__":
    main()
