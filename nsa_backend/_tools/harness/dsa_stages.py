"""Read back and check the stages of DSA: the indexer's cache, and each query's top-k."""

import torch

from nsa_backend._reference.topk import as_mask

from .cases import relative_error
from .ours import Ours


def selected_blocks(ours: Ours) -> torch.Tensor:
    """[tokens, 1, topk]: a block is a single token here."""
    return ours.topk()[:, None]


def summary_error(ours: Ours) -> float:
    """The problem's index keys are numbers that the cache can hold."""
    cache, pages = ours.index_cache, slice(ours.first_page, None)
    stored = cache._keys[pages].float() * cache._scales[pages, :, None]
    return relative_error(stored.flatten(0, 1), ours.problem.index_keys.float()).item()


def selection_error(ours: Ours, indices: torch.Tensor, samples: int) -> float:
    """How far a dropped key's score lies over a kept one's, in deviations of a query's scores.

    It is infinite for a list of the wrong length.
    """
    problem, errors = ours.problem, [0.0]
    for request, token, position in problem.samples(samples):
        key = torch.arange(problem.case.lengths[request][1], device=token.device)
        keys, seen = (
            problem.index_keys[problem.slots(request, key)].double(),
            key <= position[:, None],
        )
        products = (problem.index_q[token].double() @ keys.T).relu()
        scores = (problem.index_weights[token, None].double() @ products)[:, 0]
        kept = as_mask(indices[token, 0], len(key))
        if not torch.equal((kept & seen).sum(1), (position + 1).clamp(max=indices.shape[2])):
            return torch.inf
        gap = scores.where(seen & ~kept, -torch.inf).amax(1) - scores.where(kept, torch.inf).amin(1)
        errors.append((gap / scores.std(1, correction=0)).max().item())
    return torch.tensor(errors).max().item()
