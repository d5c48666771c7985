"""Read back and check the stages of selection by sketches: summaries and draws.

With sparse prefill every request is taken to be a prompt, and otherwise every query to select.
"""

from collections.abc import Iterator

import torch

from nsa_backend._core.summary import BLOCK_SIZE
from nsa_backend._reference import dense, sketch
from nsa_backend._reference.request import Request, requests_of
from nsa_backend._triton import SketchPlan
from nsa_backend._triton.stages.sparse_decode import SparseDecode
from nsa_backend._triton.stages.sparse_prefill import SparsePrefill
from nsa_kernels.cache.sketch import CODE_ROWS
from nsa_kernels.common.draw_rule import TEAM

from .cases import relative_error
from .draws import Draws, draw_error, read_block_draws, read_draws
from .ours import Ours


def _selecting(ours: Ours) -> Iterator[tuple[Request, torch.Tensor, torch.Tensor]]:
    """The request, tokens and positions of each query block that selects."""
    config, q = ours.problem.case.sparse, ours.problem.q
    plan = dense.SketchPlan(
        ours.batch, ours.layer, len(q), config._decode_rule, config._prefill_rule
    )
    for request in requests_of(ours.batch, ours.layer, ours.view, ours.problem.score_mod):
        for query_block in plan.selecting(request):
            token = torch.arange(query_block.start, query_block.stop, device=q.device)
            yield request, token, token + request.to_position


def selected_blocks(ours: Ours) -> Draws:
    """What each query drew."""
    problem, plan = ours.problem, ours.plan()
    assert isinstance(plan, SketchPlan)
    call = plan.call(problem.new_output(), problem.q, ours.view, problem.score_mod)
    if (prefill := plan.stage(SparsePrefill)) is None:
        return read_draws(plan.stage(SparseDecode), call)
    indices = prefill.draw(call)
    draws: Draws = {}
    for nth, (_, token, position) in enumerate(_selecting(ours)):
        context, teams = int(position[-1]) + 1, -(-ours.layer.group // TEAM.value)
        times = read_block_draws(indices, nth, context).repeat_interleave(BLOCK_SIZE, 1)
        draws |= dict.fromkeys(token.tolist(), times[:, None, :context].expand(-1, teams, -1))
    return draws


def summary_error(ours: Ours) -> float:
    """Rounding can tip a key to the next level, so the codes' error is the share that differs."""
    dim = ours.view.head_dim
    keys = ours.problem.k.flatten(0, 1).unflatten(0, (-1, BLOCK_SIZE)).transpose(1, 2)
    both = torch.stack([ours.summaries(), sketch.sketch(keys.float())])
    codes, means, steps = both.split([CODE_ROWS.value * dim, 2 * dim, 4], dim=-1)
    errors = (
        (codes[0] != codes[1]).float().mean(-1).max(),
        relative_error(*means.view(torch.float16).float()),
        relative_error(*steps.view(torch.float32)),
    )
    return torch.stack(errors).max().item()


def selection_error(ours: Ours, draws: Draws, samples: int) -> float:
    """The worst error among all the queries' draws. It is infinite for a wrong list."""
    errors, config = [0.0], ours.problem.case.sparse
    for request, token, position in _selecting(ours):
        if (found := draws.get(int(token[0]))) is not None:
            rule = config._decode_rule if request.is_decode else config._prefill_rule
            errors.append(draw_error(request, ours.problem.q[token], position, rule, found))
        elif not ours.problem.case.shared:  # or else it may be exact, to share its prefix
            return torch.inf
    return torch.tensor(errors).max().item()
