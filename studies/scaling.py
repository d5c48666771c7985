"""Print the time and the workspace of one request's call, at contexts from 100k to 1M tokens."""

from functools import partial

import torch

from nsa_backend import NSAConfig, SparseConfig
from nsa_backend._methods.dsa import DsaConfig
from nsa_backend._tools.harness import measure, oracle
from nsa_backend._tools.harness.cases import Case, Problem
from nsa_backend._tools.harness.ours import Ours

CONTEXTS = (100_000, 300_000, 1_000_000)
CHUNK = 2048
DSA = {"sparse": DsaConfig(), "heads": 16, "kv_heads": 1, "head_dim": 576, "v_head_dim": 512}
WORK = {
    "Exact decode": (1, {}),
    "Sparse decode": (1, {"sparse": SparseConfig(), "like_model": True}),
    "NSA decode": (1, {"sparse": NSAConfig(), "heads": 128}),
    "DSA decode": (1, DSA),
    "Exact prefill": (CHUNK, {}),
    "Sparse prefill": (CHUNK, {"sparse": SparseConfig(prefill=True)}),
    "NSA prefill": (CHUNK, {"sparse": NSAConfig(), "heads": 128}),
    "DSA prefill": (CHUNK, DSA),
}


def case_of(name: str, context: int) -> Case:
    queries, options = WORK[name]
    return Case(name, ((queries, context),), **options)


def cell(case: Case) -> str:
    ours = Ours(problem := Problem(case, torch.device("cuda", 0)))
    out = problem.new_output()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ours(out)
    workspace = torch.cuda.max_memory_allocated() - before
    error = oracle.attention_error(problem, out, oracle.selection_of(ours), samples=2)
    if not error <= oracle.TOLERANCE:
        raise RuntimeError(f"{case.name} at {case.max_seq_len} is wrong, by {error:.2g}")
    time = measure.median_microseconds({"ours": partial(ours, out)}, rounds=9)["ours"]
    return f"{time:.0f} µs, {workspace / 2**20:.0f} MiB"


if __name__ == "__main__":
    print("time, workspace", *CONTEXTS, sep=" | ")
    for name in WORK:
        print(name, *(cell(case_of(name, size)) for size in CONTEXTS), sep=" | ")
