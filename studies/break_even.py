"""Print exact decode's time over sparse decode's, by the number of requests and their context."""

from functools import partial

import torch

from nsa_backend import SparseConfig
from nsa_backend._tools.harness import measure
from nsa_backend._tools.harness.cases import Case, K, Problem, decodes
from nsa_backend._tools.harness.ours import Ours

CONTEXTS = (5, 8, 12, 16, 24, 32)


def gain(requests: int, context: int) -> float:
    calls = {}
    for name, sparse in ("exact", None), ("sparse", SparseConfig(exact_below=0)):
        case = Case(name, decodes(requests, context), sparse=sparse, like_model=True)
        problem = Problem(case, torch.device("cuda", 0))
        calls[name] = partial(Ours(problem), problem.new_output())
    times = measure.median_microseconds(calls, rounds=21)
    return times["exact"] / times["sparse"]


if __name__ == "__main__":
    print("requests", *(f"{size}k" for size in CONTEXTS), sep=" | ")
    for requests in 1, 4, 32:
        print(requests, *(f"{gain(requests, size * K + 5):.2f}x" for size in CONTEXTS), sep=" | ")
