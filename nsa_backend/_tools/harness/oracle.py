"""Check what the kernels made of a problem, against PyTorch."""

from functools import partial
from typing import Any

import torch

from nsa_backend._api.layouts import convert_cache
from nsa_backend._reference.latent import unpacked_pages
from nsa_backend._reference.topk import as_mask
from nsa_kernels.common.draw_rule import TEAM

from . import dsa_stages, measure, sketch_stages, trained_stages
from .cases import Problem, relative_error
from .draws import Draws
from .ours import Ours

TOLERANCE = 1e-2
"""On every error here. Rounding to bf16 gives an attention error of about 3e-3."""


_STAGES = {
    "sketch": sketch_stages,
    "nsa": trained_stages,
    "infllm": trained_stages,
    "dsa": dsa_stages,
}
"""For each method that selects, the module that reads its stages back and checks them."""


def selection_of(contender: Any) -> torch.Tensor | Draws | None:
    """The blocks [tokens, kv_heads, n] that it keeps, perhaps padded with -1, or else its draws."""
    if not isinstance(contender, Ours):
        return getattr(contender, "selected_blocks", lambda: None)()
    stages = _STAGES.get(contender.method.name)
    return stages.selected_blocks(contender) if stages else contender.problem.chosen


def attention_error(
    problem: Problem,
    out: torch.Tensor,
    blocks: torch.Tensor | Draws | None = None,
    samples: int = 8,
) -> float:
    """Against float64 attention, on a spread of each request's queries. NaN if `out` has one.

    With `blocks` [tokens, kv_heads, n], the reference attends to those alone, and is NSA's if the
    problem has gates. With draws, each key counts as many times as they say.
    """
    case, errors = problem.case, [out.sum(dtype=torch.float64) * 0]
    for request, token, position in problem.samples(samples):
        key = torch.arange(case.lengths[request][1], device=out.device)
        slots = problem.slots(request, key)
        k, v = (cache.flatten(0, 1)[slots].double() for cache in (problem.k, problem.v))
        q = problem.q[token].double().unflatten(1, (case.kv_heads, -1))
        distance = position[:, None, None] - key  # [query, kv_head, key]
        seen = (distance >= 0) & (distance < (case.window or len(key)))
        kept, times = seen, None
        if isinstance(blocks, dict):
            times = _times_counted(blocks, token, case.kv_heads, q.shape[2], len(key))
        elif blocks is not None:
            kept = seen & as_mask(blocks[token], len(key) // case.block + 1)[..., key // case.block]
        expected = _attention(problem, q, k, v, distance, kept, times)
        if blocks is not None and problem.gates is not None:
            gate = problem.gates[token].double().view(*q.shape[:3], 3, 1).unbind(3)
            window = _attention(problem, q, k, v, distance, seen & (distance < case.sparse.window))
            whole, ends = len(key) // case.block, slice(case.block - 1, None, case.block)
            k, v = (
                x[: whole * case.block].unflatten(0, (whole, case.block)).mean(1) for x in (k, v)
            )
            compressed = _attention(problem, q, k, v, distance[..., ends], seen[..., ends])
            expected = gate[0] * compressed + gate[1] * expected + gate[2] * window
        errors.append(relative_error(out[token].flatten(1), expected.flatten(1)))
    return torch.stack(errors).max().item()


def _times_counted(
    draws: Draws, token: torch.Tensor, kv_heads: int, group: int, keys: int
) -> torch.Tensor:
    """[query, kv_head, group, key]. A query that did not draw counts each key once."""
    times = torch.ones(len(token), kv_heads, group, keys, dtype=torch.float64, device=token.device)
    for nth, each in enumerate(token.tolist()):
        if (drawn := draws.get(each)) is not None:
            times[nth, ..., : drawn.shape[2]] = drawn[:, torch.arange(group) // TEAM.value]
    return times


def _attention(
    problem: Problem,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    distance: torch.Tensor,
    seen: torch.Tensor,
    times: torch.Tensor | None = None,
) -> torch.Tensor:
    """[query, kv_head, group, dim], like q. It is zero for a query that sees no key."""
    options, per_head = problem.score_mod, (*q.shape[1:3], 1)
    logits = torch.einsum("nhgd,khd->nhgk", q, k) * options.scale
    if options.softcap is not None:
        logits = options.softcap * torch.tanh(logits / options.softcap)
    if options.alibi_slopes is not None:
        logits -= options.alibi_slopes.view(per_head) * distance[:, :, None]
    exact = logits.masked_fill(~seen[:, :, None], -torch.inf)
    if times is not None:
        exact += times.log()
    total = exact.logsumexp(-1, keepdim=True)
    if options.sinks is not None:
        total = total.logaddexp(options.sinks.double().view(per_head))
    return torch.einsum("nhgk,khd->nhgd", (exact - total.clamp(min=-1e300)).exp(), v)


def _write_error(ours: Ours) -> float:
    """The number of elements that differ."""
    if ours.problem.case.has_packed_latents:
        stored = unpacked_pages(ours.view, slice(ours.first_page, None))
        return (stored != ours.problem.k[:, :, 0]).sum().item()
    view = convert_cache(ours.cache, "NHD")._view if ours.problem.case.packed else ours.view
    pairs = (
        (view.keys[:, :, 0, ..., 0], ours.problem.k),
        (view.values[:, :, 0, ..., 0], ours.problem.v),
    )
    return sum(
        (stored[ours.first_page :].to(new.dtype) != new).sum().item() for stored, new in pairs
    )


def stage_errors(ours: Ours, samples: int = 8, as_served: bool = False) -> dict[str, float]:
    """Run the problem, and give the error of each stage, by what it makes.

    With `as_served`, it also runs in a server's two other ways: replayed, and as a CUDA graph.
    """
    problem, blocks = ours.problem, selection_of(ours)
    outputs = {"output": problem.new_output()}
    ours(outputs["output"])
    errors = {"cache": _write_error(ours)}
    if stages := _STAGES.get(ours.method.name):
        errors["summaries"] = stages.summary_error(ours)
        chosen = "draws" if isinstance(blocks, dict) else "blocks"
        errors[chosen] = stages.selection_error(ours, blocks, samples)
    if as_served:
        outputs["replayed output"] = problem.new_output()
        ours.replay(outputs["replayed output"])
        outputs["graph's output"] = out = problem.new_output()
        graph = measure.capture(partial(ours, out), out)
        graph.replay()
        out.fill_(torch.nan)
        graph.replay()  # on whatever the first replay left in the graph's memory
    return errors | {
        name: attention_error(problem, out, blocks, samples) for name, out in outputs.items()
    }


def wrong_stages(errors: dict[str, float]) -> list[str]:
    return [stage for stage, error in errors.items() if not error <= TOLERANCE]
