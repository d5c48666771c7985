"""The host's time in an eager call, beside the baseline's. The GPU's own time is left out."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from nsa_backend import SparseConfig, paged_attention
from nsa_backend._tools.harness import oracle
from nsa_backend._tools.harness.baselines import find_baselines
from nsa_backend._tools.harness.cases import Case, K, Problem, decodes
from nsa_backend._tools.harness.ours import Ours

CASES = (
    Case("decode 1 x 16k", decodes(1, 16 * K)),
    Case("decode 8 x 16k", decodes(8, 16 * K)),
    Case("mixed 256 over 2k with 7 x 2k", (*decodes(7, 2 * K), (256, 2 * K))),
    Case("sparse 8 x 16k", decodes(8, 16 * K), sparse=SparseConfig()),
)
CALLS = 32  # in a row, as a model's layers make them, and too few to fill the GPU's queue


def microseconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(31):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times) / CALLS


def api_call(ours: Ours) -> Callable[..., torch.Tensor]:
    problem, case = ours.problem, ours.problem.case
    batch = problem.block_table, problem.query_start, problem.seq_lens, case.max_query_len
    return partial(paged_attention, problem.q, ours.cache, *batch, sparse=case.sparse)


def main() -> None:
    baseline = find_baselines()[0]["FLASH_ATTN_3"]
    print("work | ours µs | with out= | FlashAttention 3")
    for case in CASES:
        ours = Ours(problem := Problem(case, torch.device("cuda", 0)))
        call, out = api_call(ours), problem.new_output()
        calls = call, partial(call, out=out), partial(baseline(problem), problem.new_output())
        times = [f"{microseconds(each):.0f}" for each in calls]
        call(out=out.fill_(torch.nan))
        assert oracle.attention_error(problem, out, oracle.selection_of(ours)) <= oracle.TOLERANCE
        print(case.name, *times, sep=" | ")


if __name__ == "__main__":
    main()
