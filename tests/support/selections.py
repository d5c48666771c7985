"""Run a batch, and read back what sparse decode or sparse prefill chose in that very call."""

from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch

from nsa_backend._reference import dense as reference
from nsa_backend._reference import tokens
from nsa_backend._reference.request import Request
from nsa_backend._triton.dense import DensePlan
from support import oracle_sparse


class Choice(NamedTuple):
    """What one generating query chose."""

    bins: torch.Tensor  # [kv_heads, candidates]
    kept: torch.Tensor  # [kv_heads, context] bool


def generating_queries(batch):
    """(request, position, token of q) of each query that should select, in the batch's order."""
    return [
        (request, position, int(batch.starts[request + 1]) - context + position)
        for request, (queries, context) in enumerate(batch.lengths)
        for position in range(context - queries, context)
        if queries <= 8 and oracle_sparse.selects(batch.sparse, position + 1)
    ]


def query_blocks(batch):
    """(request, first position, end) of each query block of prompt tokens that should select."""
    return [
        (request, first, end)
        for request, (queries, context) in enumerate(batch.lengths)
        for first, end in oracle_sparse.query_blocks(batch.sparse, context - queries, context)
    ]


def _unreplayed():
    """A replay would run none of the Python that is spied on."""
    return mock.patch("nsa_backend._triton.replay._eager_stream", return_value=None)


@contextmanager
def _calls(owner, name):
    """Collects the arguments and the result of each call."""
    function, calls = getattr(owner, name), []

    def spy(*arguments):
        calls.append((arguments, result := function(*arguments)))
        return result

    with mock.patch.object(owner, name, spy):
        yield calls


def _decode_in_pytorch(batch, options):
    with _calls(tokens, "choose_by_bins") as chosen, _calls(Request, "is_blind") as judged:
        out = batch.run(**options)
    choices = []
    for ((bins, _, position, _), choice), (_, blind) in zip(chosen, judged, strict=True):
        kept = torch.zeros(len(bins), position + 1, dtype=bool).scatter_(1, choice.kept, True)
        choices.append(Choice(bins, kept | blind[:, None]))
    return out, choices


def _decode_in_kernels(batch, options):
    select, lists = DensePlan.select, []

    def spy(*arguments):
        for each in select(*arguments):
            made = each.scores.bins, each.indices.cache_blocks, each.indices.dropped
            lists.extend(zip(*(x[: len(each.lists)].clone() for x in made), strict=True))
            yield each

    with _unreplayed(), mock.patch.object(DensePlan, "select", spy):
        out = batch.run(**options)
    choices = []
    for nth, (request, position, _) in enumerate(generating_queries(batch)):
        (bins, listed, dropped), slots = lists[nth], batch.slots(request)[: position + 1]
        kept = slots.new_ones(len(bins), len(slots), dtype=bool)
        for head in dropped[:, 0].nonzero()[:, 0].tolist():
            size = len(slots) - int(dropped[head])
            kept[head] = torch.isin(slots, listed[head, :size].long())
            assert kept[head].sum() == size, "a slot is listed twice, or is not the query's"
        free = oracle_sparse.candidates(batch.sparse, len(slots))
        choices.append(Choice(bins[:, free].long(), kept))
    return out, choices


def run_decode(batch, **options):
    """The output, and a `Choice` for each of `generating_queries`."""
    run = _decode_in_pytorch if batch.path.name == "torch" else _decode_in_kernels
    return run(batch, options)


def run_prefill(batch, **options):
    """The output, and a list of blocks [kv_heads, capacity] for each of `query_blocks`."""
    with (
        _unreplayed(),
        _calls(reference, "choose_blocks") as chosen,
        _calls(DensePlan, "select_for_prefill") as listed,
    ):
        out = batch.run(**options)
    if batch.path.name == "torch":
        return out, [blocks for _, blocks in chosen]
    ((_, indices),) = listed
    return out, list(indices.blocks[: len(query_blocks(batch))])
