"""Run a batch, and read back what sparse decode or sparse prefill chose."""

from contextlib import contextmanager
from unittest import mock

import torch

from nsa_backend._reference import dense as reference
from nsa_backend._tools.harness.draws import read_block_draws, read_draws
from nsa_backend._triton.stages import sparse_decode
from nsa_backend._triton.stages.sparse_decode import SparseDecode
from nsa_backend._triton.stages.sparse_prefill import SparsePrefill
from nsa_kernels.attention.output import Output
from nsa_kernels.common.addressing import rows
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


def _kernels_draws(stage, call, used):
    """From the lists that the call `used`, or from a second run if it wrote over any of them."""
    prepare = stage.prepare

    def copy_or_prepare(call, wanted):
        programs, _, words = wanted.marks.shape
        if programs > len(used.marks) or wanted.capacity > used.capacity:
            return prepare(call, wanted)
        return lambda: wanted.marks.copy_(used.marks[:programs, :, :words])

    out = Output(rows(torch.empty_like(call.out.rows.base)))
    counters = None if call.counters is None else call.counters.clone()
    with mock.patch.object(stage, "prepare", copy_or_prepare):
        draws = read_draws(stage, call._replace(out=out, counters=counters))
    return [draws[token].long() for token in sorted(draws)]


def run_decode(batch, **options):
    """The output, and the draws of each query that drew, as `oracle_sparse.Decode` has them."""
    with (
        _unreplayed(),
        _calls(reference, "draw_tokens") as drawn,
        _calls(SparseDecode, "run") as given,
        _calls(sparse_decode, "draw_and_attend") as launched,
    ):
        out = batch.run(**options)
    if batch.path.name == "torch":
        return out, [times[:, :: oracle_sparse.TEAM, 0] for _, (_, times, _) in drawn]
    ((stage, call), _), ((_, _, lists, *_), _) = given[0], launched[0]
    return out, _kernels_draws(stage, call, lists)


def run_prefill(batch, **options):
    """The output, and the draws of each of `query_blocks`, as `oracle_sparse.Prefill` has them."""
    with (
        _unreplayed(),
        _calls(reference, "draw_blocks") as chosen,
        _calls(SparsePrefill, "draw") as listed,
    ):
        out = batch.run(**options)
    if batch.path.name == "torch":
        return out, [drawn.times for _, drawn in chosen]
    ((_, indices),) = listed
    ends = [end for _, _, end in query_blocks(batch)]
    return out, [read_block_draws(indices, nth, end).long() for nth, end in enumerate(ends)]
