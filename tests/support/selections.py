"""Run a batch, and read back what sparse decode or sparse prefill chose."""

from contextlib import contextmanager
from unittest import mock

import torch

from nsa_backend._reference import dense as reference
from nsa_backend._tools.harness.draws import read_draws
from nsa_backend._triton.dense import DensePlan
from support import oracle_sparse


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


def run_decode(batch, **options):
    """The output, and for each of `generating_queries` its draws, as the oracle defines them.

    The kernels keep no draws. So those come from a second run, which has room for them all.
    """
    with (
        _unreplayed(),
        _calls(reference, "attend_to_draws") as drawn,
        _calls(DensePlan, "inputs") as given,
    ):
        out = batch.run(**options)
    if batch.path.name == "torch":
        return out, [times[:, :: oracle_sparse.TEAM, 0] for _, (_, times, _) in drawn]
    (plan, *_), inputs = given[0]
    if inputs.counters is not None:
        inputs = inputs._replace(counters=inputs.counters.clone())
    draws = read_draws(plan, inputs, torch.empty_like(out))
    return out, [draws[token].long() for token in sorted(draws)]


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
