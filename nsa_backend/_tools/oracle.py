"""Check what the kernels made of a problem, against PyTorch."""

import torch

from nsa_kernels.sketch import CODE_ROWS, sketch_bytes

from .. import _torch_choice, _torch_sketch
from .._config import BLOCK_SIZE
from .cases import Problem
from .ours import Ours

TOLERANCE = 1e-2
"""On every error here. Rounding to bf16 gives an attention error of about 3e-3."""


def _relative(found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """The worst error among the rows, each relative to its own norm."""
    return ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


def attention_error(
    problem: Problem, out: torch.Tensor, blocks: torch.Tensor | None = None, samples: int = 8
) -> float:
    """Against float64 attention, on a spread of each request's queries. NaN if `out` has one.

    With `blocks` [tokens, kv_heads, count], the reference attends to those alone.
    """
    case, errors, start = problem.case, [out.sum(dtype=torch.float64) * 0], 0
    for request, (queries, context) in enumerate(case.lengths):
        key = torch.arange(context, device=out.device)
        slots = problem.slots(request, key)
        k, v = (cache.flatten(0, 1)[slots].double() for cache in (problem.k, problem.v))
        query = torch.linspace(0, queries - 1, min(queries, samples)).round().to(key)
        q = problem.q[start + query].double().unflatten(1, (case.kv_heads, -1))
        distance = (context - queries + query)[:, None, None] - key  # [query, kv_head, key]
        seen = (distance >= 0) & (distance < (case.window or context))
        if blocks is not None:
            seen = seen & (blocks[start + query, :, :, None] == key // BLOCK_SIZE).any(2)
        weights = _weights(problem, torch.einsum("nhgd,khd->nhgk", q, k), distance, seen)
        expected = torch.einsum("nhgk,khd->nhgd", weights, v)
        errors.append(_relative(out[start + query].flatten(1), expected.flatten(1)))
        start += queries
    return torch.stack(errors).max().item()


def _weights(
    problem: Problem, products: torch.Tensor, distance: torch.Tensor, seen: torch.Tensor
) -> torch.Tensor:
    """The softmax of products [query, kv_head, group, key]."""
    options, per_head = problem.logits, (*products.shape[1:3], 1)
    logits = products * options.scale
    if options.softcap is not None:
        logits = options.softcap * torch.tanh(logits / options.softcap)
    if options.alibi_slopes is not None:
        logits -= options.alibi_slopes.view(per_head) * distance[:, :, None]
    total = logits.masked_fill_(~seen[:, :, None], -torch.inf).logsumexp(-1, keepdim=True)
    if options.sinks is not None:
        total = total.logaddexp(options.sinks.double().view(per_head))
    return (logits - total).exp()


def _write_error(ours: Ours) -> float:
    """The number of elements that differ."""
    pairs = (ours.cache.k, ours.problem.k), (ours.cache.v, ours.problem.v)
    return sum(
        (stored[ours.first_page :].to(new.dtype) != new).sum().item() for stored, new in pairs
    )


def _summaries(ours: Ours) -> torch.Tensor:
    """[blocks of the problem's cache, kv_heads, bytes]."""
    assert ours.cache.summaries is not None
    summaries = ours.cache.summaries[ours.first_page :].flatten(0, 1)
    return summaries[..., : sketch_bytes(ours.cache.head_dim)]


def _summary_error(ours: Ours) -> float:
    """Rounding can tip a key to the next level, so the codes' error is the share that differs."""
    dim = ours.cache.head_dim
    keys = ours.problem.k.flatten(0, 1).unflatten(0, (-1, BLOCK_SIZE)).transpose(1, 2)
    both = torch.stack([_summaries(ours), _torch_sketch.sketch(keys.float())])
    codes, means, steps = both.split([CODE_ROWS.value * dim, 2 * dim, 4], dim=-1)
    errors = (
        (codes[0] != codes[1]).float().mean(-1).max(),
        _relative(*means.view(torch.float16).float()),
        _relative(*steps.view(torch.float32)),
    )
    return torch.stack(errors).max().item()


def _choice_error(ours: Ours, blocks: torch.Tensor) -> float:
    """How far the chosen blocks' scores fall short of the best, rank by rank."""
    problem, case, summaries = ours.problem, ours.problem.case, _summaries(ours)
    assert case.sparse is not None and not case.logit_options
    queries = [
        (request, position)
        for request, (count, context) in enumerate(case.lengths)
        for position in range(context - count, context)
    ]
    errors = []
    for q, chosen, (request, position) in zip(problem.q, blocks.long(), queries, strict=True):
        if (chosen.diff() <= 0).any() or chosen.min() < 0 or chosen.max() > position // BLOCK_SIZE:
            return torch.inf
        competing = _torch_choice.candidates(position, case.sparse._rule)
        starts = torch.arange(competing.start, competing.stop, device=q.device) * BLOCK_SIZE
        sketches = summaries[problem.slots(request, starts) // BLOCK_SIZE]
        grouped = q.float().unflatten(0, (case.kv_heads, -1))
        logits = _torch_sketch.largest_products(grouped, sketches) * problem.logits.scale
        scores = _torch_choice.block_scores(logits, position, case.sparse._rule).clamp(max=1e9)
        found, best = scores.gather(1, chosen), scores.topk(chosen.shape[1]).values
        errors.append((1 - found.sort(descending=True).values / best).max())
    return torch.stack(errors).max().item()


def stage_errors(ours: Ours, samples: int = 8) -> dict[str, float]:
    """Run the problem, and give the error of each stage, by what it makes."""
    out, blocks = ours.problem.new_output(), ours.selected_blocks()
    ours(out)
    errors = {"cache": _write_error(ours)}
    if blocks is not None:
        errors |= {"summaries": _summary_error(ours), "blocks": _choice_error(ours, blocks)}
    return errors | {"output": attention_error(ours.problem, out, blocks, samples)}


def wrong_stages(errors: dict[str, float]) -> list[str]:
    return [stage for stage, error in errors.items() if not error <= TOLERANCE]
