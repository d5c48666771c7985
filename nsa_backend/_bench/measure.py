"""Check outputs, and time GPU work."""

import statistics
from collections.abc import Callable, Mapping

import torch

from .._config import BLOCK_SIZE
from .cases import Problem

TOLERANCE = 1e-2
"""On a query's relative error, over all its heads. Rounding to bf16 gives about 3e-3."""

_CHECKED_QUERIES = 8
_FLUSH_BYTES = 512 << 20


def worst_error(problem: Problem, out: torch.Tensor, blocks: torch.Tensor | None = None) -> float:
    """Against float32 attention, on a spread of each request's queries. NaN if `out` has one.

    With `blocks` [tokens, kv_heads, count], the reference attends to those alone.
    """
    case, errors, start = problem.case, [out.sum(dtype=torch.float32) * 0], 0
    for request, (queries, context) in enumerate(case.lengths):
        key = torch.arange(context, device=out.device)
        slots = problem.slots(request, key)
        k, v = (cache.flatten(0, 1)[slots].float() for cache in (problem.k, problem.v))
        query = torch.linspace(0, queries - 1, min(queries, _CHECKED_QUERIES)).long().to(key.device)
        q = problem.q[start + query].float().unflatten(1, (case.kv_heads, -1))
        distance = (context - queries + query)[:, None, None] - key  # [query, kv_head, key]
        seen = (distance >= 0) & (distance < (case.window or context))
        if blocks is not None:
            seen = seen & (blocks[start + query, :, :, None] == key // BLOCK_SIZE).any(2)
        logits = torch.einsum("nhgd,khd->nhgk", q, k) * case.head_dim**-0.5
        weights = logits.masked_fill(~seen[:, :, None], -torch.inf).softmax(-1)
        expected = torch.einsum("nhgk,khd->nhgd", weights, v).flatten(1)
        difference = out[start + query].flatten(1) - expected
        errors.append((difference.norm(dim=1) / expected.norm(dim=1)).max())
        start += queries
    return torch.stack(errors).max().item()


def median_microseconds(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Replay each call as a graph, from a cold cache. The calls take turns, so they share drift."""
    graphs = {}
    for name, call in calls.items():
        call()
        graphs[name] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[name]):
            call()
    flush = torch.zeros(_FLUSH_BYTES // 4, device="cuda")
    events: dict[str, list[list[torch.cuda.Event]]] = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, graph in graphs.items():
            start, end = pair = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
            flush.sum()  # a read: a write would leave the call dirty lines to evict
            start.record()
            graph.replay()
            end.record()
            events[name].append(pair)
    torch.cuda.synchronize()
    return {
        name: 1000 * statistics.median(start.elapsed_time(end) for start, end in pairs[1:])
        for name, pairs in events.items()
    }


def memory_bytes_per_second() -> float:
    """The faster of a large read and a large copy, counting the copy's reads and writes."""
    source = torch.randn(1 << 29, device="cuda")
    copy = torch.empty_like(source)
    times = median_microseconds({"read": source.sum, "copy": lambda: copy.copy_(source)}, rounds=9)
    return source.nbytes * max(1 / times["read"], 2 / times["copy"]) * 1e6
