"""The roofline of a case: the longer of moving its bytes and doing its matrix products."""

from collections.abc import Callable
from typing import NamedTuple

from nsa_backend._core.batch import GENERATING_LEN
from nsa_backend._methods.dsa import Dsa
from nsa_backend._methods.trained import Trained
from nsa_kernels.cache.means import QUARTERS
from nsa_kernels.common.draw_rule import QUERY_BLOCK

from .cases import INDEX_DIM, INDEX_HEADS, Case


class Ceilings(NamedTuple):
    """What the GPU does in a second, at best."""

    bytes: float
    operations: float


class _Sparsity(NamedTuple):
    """What a method that selects has to read and multiply."""

    selected: Callable[[int], int]  # the most keys that a query attends to, by its context
    query_block: int  # the prompt tokens that share one choice
    window: int = 0  # the keys of a window branch
    attended_means: int = 0  # for each block
    scored_means: int = 0  # likewise


def _sparsity(case: Case, drawn: float | None) -> _Sparsity | None:
    """None if the case reads every key."""
    if isinstance(method := case.method, Trained):
        rule, means = method.scoring.rule, (0, QUARTERS.value) if method.quarters else (1, 0)
        return _Sparsity(lambda _: rule.topk * rule.block, 1, method.branch_window, *means)
    if isinstance(method, Dsa):
        return _Sparsity(lambda _: method.config.topk, 1)
    if drawn is None or drawn == 1:
        return None
    return _Sparsity(lambda context: round(drawn * context), QUERY_BLOCK.value)


def cache_bytes(case: Case, drawn: float | None = None) -> int:
    """What a call must read from the cache, if its choices overlap no more than they have to.

    Where queries draw, `drawn` is the share of the keys that a query read.
    """
    dims, tokens, summaries = case.dims, sum(context for _, context in case.lengths), 0
    if sparse := _sparsity(case, drawn):
        summary = case.method.summary  # DSA has the indexer's cache in its place
        row = summary.row_bytes(dims, case.dtype) if summary else INDEX_DIM + 4
        summaries = tokens // case.block * row
        window = max(sparse.window - 2 * case.block, 0)  # two of its blocks are selected as well
        tokens = 0
        for queries, context in case.lengths:  # a short run of queries could share one choice
            choices = 1 if queries <= GENERATING_LEN else -(-queries // sparse.query_block)
            tokens += min(context, (sparse.selected(context) + window) * choices)
    else:
        tokens -= case.shared * (len(case.lengths) - 1)
    element = 1 if case.fp8 else case.dtype.itemsize
    width = case.head_dim if case.is_latent else sum(dims)
    return case.kv_heads * (tokens * width * element + summaries)


def operations(case: Case, drawn: float | None = None) -> int:
    """Count the 16-bit products that the result needs. Top-k and sketches count as free."""
    if (sparse := _sparsity(case, drawn)) is None:
        return case.operations
    (key_dim, value_dim), attended, scored = case.dims, 0, 0
    for keys in (key + 1 for n, context in case.lengths for key in range(context - n, context)):
        attended += min(keys, sparse.selected(keys)) + min(keys, sparse.window)
        attended += keys * sparse.attended_means // case.block
        scored += keys * sparse.scored_means // case.block
    indexer = 0
    if isinstance(case.method, Dsa):  # its products are in fp8, so each counts half
        indexer = case.operations // (2 * case.heads * sum(case.dims)) * INDEX_HEADS * INDEX_DIM
    return 2 * case.heads * (attended * (key_dim + value_dim) + scored * key_dim) + indexer


def microseconds(case: Case, ceilings: Ceilings, drawn: float | None = None) -> float:
    rows = sum(queries for queries, _ in case.lengths) * case.heads  # of q, and of the output
    moved = cache_bytes(case, drawn) + rows * sum(case.dims) * case.dtype.itemsize
    return 1e6 * max(moved / ceilings.bytes, operations(case, drawn) / ceilings.operations)
