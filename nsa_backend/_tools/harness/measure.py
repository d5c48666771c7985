"""Time GPU work."""

import math
import statistics
from collections.abc import Callable, Mapping
from itertools import product

import torch

from .roofline import Ceilings

_FLUSH_BYTES = 512 << 20


def _graph_of(call: Callable[[], object]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph


def capture(call: Callable[[], object], out: torch.Tensor | None = None) -> torch.cuda.CUDAGraph:
    """Make a call, which compiles its kernels, and then capture it as a CUDA graph.

    The call's output `out` is filled with NaN between the two, so only a replay can make it right.
    """
    call()
    if out is not None:
        out.fill_(torch.nan)
    return _graph_of(call)


def time_graphs(
    graphs: Mapping[str, torch.cuda.CUDAGraph], rounds: int, seconds: float = math.inf
) -> dict[str, float]:
    """Each graph's median microseconds, from a cold cache. Graphs take turns, to share drift.

    After its first replay, a graph runs only as many of the rounds as fit in `seconds`. The first
    counts only if no other fits.
    """
    flush = torch.zeros(_FLUSH_BYTES // 4, device="cuda")

    def replay(graph: torch.cuda.CUDAGraph) -> Callable[[], float]:
        """Start a replay. Once the GPU has finished, the result gives its microseconds."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        flush.sum()  # a read: a write would leave the call dirty lines to evict
        start.record()
        graph.replay()
        end.record()
        return lambda: 1000 * start.elapsed_time(end)

    started = {name: replay(graph) for name, graph in graphs.items()}
    torch.cuda.synchronize()
    first = {name: read() for name, read in started.items()}
    later: dict[str, list[Callable[[], float]]] = {name: [] for name in graphs}
    for count, name in product(range(1, rounds + 1), graphs):
        if count * first[name] <= seconds * 1e6:
            later[name].append(replay(graphs[name]))
    torch.cuda.synchronize()
    return {
        name: statistics.median([read() for read in reads] or [first[name]])
        for name, reads in later.items()
    }


def median_microseconds(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Capture each call as a CUDA graph, and time its replays."""
    return time_graphs({name: capture(call) for name, call in calls.items()}, rounds)


def memory_bytes_per_second() -> float:
    """The faster of a large read and a large copy, counting the copy's reads and writes."""
    source = torch.randn(1 << 29, device="cuda")
    copy = torch.empty_like(source)
    times = median_microseconds({"read": source.sum, "copy": lambda: copy.copy_(source)}, rounds=9)
    return source.nbytes * max(1 / times["read"], 2 / times["copy"]) * 1e6


def _operations_per_second(size: int = 8192) -> float:
    """Of a large bfloat16 matrix product."""
    a, b, out = torch.randn(3, size, size, device="cuda", dtype=torch.bfloat16)
    times = median_microseconds({"product": lambda: torch.mm(a, b.T, out=out)}, rounds=9)
    return 2 * size**3 / times["product"] * 1e6


def ceilings() -> Ceilings:
    return Ceilings(memory_bytes_per_second(), _operations_per_second())
