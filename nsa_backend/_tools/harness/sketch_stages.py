"""Read back and check the stages of selection by sketches: summaries, draws and top-k.

With sparse prefill every request is taken to be a prompt, and otherwise every query to select.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from nsa_backend._core.summary import BLOCK_SIZE
from nsa_backend._reference import dense, sketch, topk
from nsa_backend._reference.request import Request, requests_of
from nsa_kernels.cache.sketch import CODE_ROWS

from .cases import relative_error
from .draws import Draws, draw_error, read_draws

if TYPE_CHECKING:
    from .ours import Ours


def _selecting(ours: "Ours") -> Iterator[tuple[Request, torch.Tensor, torch.Tensor]]:
    """The request, tokens and positions of each query block that selects."""
    config, q = ours.problem.case.sparse, ours.problem.q
    plan = dense.DensePlan(ours.batch, ours.layer, len(q), config._rule, config._prefill_rule)
    for request in requests_of(ours.batch, ours.layer, ours.cache, ours.problem.score_mod):
        for query_block in plan.selecting(request):
            token = torch.arange(query_block.start, query_block.stop, device=q.device)
            yield request, token, token + request.to_position


def selected_blocks(ours: "Ours", plan: Any) -> torch.Tensor | Draws:
    """Each query's draws in decode, or its blocks [tokens, kv_heads, n], padded by -1."""
    problem, case = ours.problem, ours.problem.case
    if (rule := case.sparse._prefill_rule) is None:
        inputs = plan.inputs(problem.q, ours.cache, problem.score_mod)
        return read_draws(plan, inputs, problem.new_output())
    indices = plan.select_for_prefill(problem.q, ours.cache, problem.score_mod)
    every = torch.arange(-(-case.max_seq_len // BLOCK_SIZE)).to(indices.blocks)
    found = every.repeat(len(problem.q), case.kv_heads, 1)
    for nth, (_, token, position) in enumerate(_selecting(ours)):
        blocks = indices.blocks[nth, :, : rule.topk_at(int(position[0]) + 1)]
        blocks = torch.nn.functional.pad(blocks, (0, len(every) - blocks.shape[1]), value=-1)
        found[token] = torch.where(indices.dropped[nth, :, None] > 0, blocks, every)
    return found


def summary_error(ours: "Ours") -> float:
    """Rounding can tip a key to the next level, so the codes' error is the share that differs."""
    dim = ours.cache.head_dim
    keys = ours.problem.k.flatten(0, 1).unflatten(0, (-1, BLOCK_SIZE)).transpose(1, 2)
    both = torch.stack([ours.summaries(), sketch.sketch(keys.float())])
    codes, means, steps = both.split([CODE_ROWS.value * dim, 2 * dim, 4], dim=-1)
    errors = (
        (codes[0] != codes[1]).float().mean(-1).max(),
        relative_error(*means.view(torch.float16).float()),
        relative_error(*steps.view(torch.float32)),
    )
    return torch.stack(errors).max().item()


def topk_error(ours: "Ours", chosen: torch.Tensor | Draws, samples: int) -> float:
    """The worst error among all the queries' choices. It is infinite for a wrong list or guard."""
    errors, config = [0.0], ours.problem.case.sparse
    for request, token, position in _selecting(ours):
        if not isinstance(chosen, dict):
            errors.append(_block_error(ours, request, token, position, chosen[token[0]].long()))
        elif (found := chosen.get(int(token))) is not None:
            q = ours.problem.q[token]
            errors.append(draw_error(request, q, int(position), config._rule, found))
        elif not ours.problem.case.shared:  # or else it may be exact, to share its prefix
            return torch.inf
    return torch.tensor(errors).max().item()


def _block_error(
    ours: "Ours",
    request: Request,
    token: torch.Tensor,
    position: torch.Tensor,
    blocks: torch.Tensor,
) -> float:
    """How far the chosen blocks' scores fall short of the best, rank by rank."""
    rule, q, first = ours.problem.case.sparse._prefill_rule, ours.problem.q[token], int(position[0])
    blind = request.is_blind(q[-1], topk.candidates(first, rule))
    if ((blocks[:, -1] >= 0) != blind).any():
        return torch.inf
    if not len(chosen := blocks[~blind, : rule.topk_at(first + 1)]):
        return 0.0
    if (chosen.diff() <= 0).any() or chosen.min() < 0 or chosen.max() > position[-1] // BLOCK_SIZE:
        return torch.inf
    scores = dense.block_scores(request, q, position, rule)[~blind].clamp(max=1e9)
    found, best = scores.gather(1, chosen), scores.topk(chosen.shape[1]).values
    return (1 - found.sort(descending=True).values / best).max().item()
