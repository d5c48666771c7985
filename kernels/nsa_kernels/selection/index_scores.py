"""The first kernel of DSA's indexer: score every key that a query sees.

A key's score is the sum over the indexer's heads of weight * relu(q . k). It is stored as a *rank*,
an int32 that orders as the score does. The best rank of each *run* of 8 keys is stored too, which
spares the top-k most of its reading.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from nsa_kernels.cache.index_keys import IndexKeys, index_key_pointers
from nsa_kernels.common.addressing import Rows, row_pointers, rows
from nsa_kernels.common.kernel_config import KernelConfig
from nsa_kernels.common.launch import launch
from nsa_kernels.scheduling.tokens import Requests, place_of

RUN = tl.constexpr(8)
LOWEST_RANK = tl.constexpr(-(2**31))


class Ranks(NamedTuple):
    """The int32 workspace, with a row for each query of a pass."""

    of_keys: tl.tensor  # [rows, width]
    of_runs: tl.tensor  # [rows, width / RUN]
    best_runs: tl.tensor  # [rows, topk]
    width: int  # whole tiles


@triton.jit
def _rank(score: tl.tensor) -> tl.tensor:
    """From sign and magnitude to two's complement, in which both zeros are one."""
    bits = score.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, LOWEST_RANK - bits, bits)


@triton.jit(do_not_specialize=["requests", "first_token"])
def index_score_kernel(
    ranks: Ranks,
    q: Rows,
    weights: Rows,
    keys: IndexKeys,
    batch: Requests,
    requests: int,
    first_token: int,
    HEADS: tl.constexpr,
    TOPK: tl.constexpr,
    KEYS: tl.constexpr,
    LDS_KEY: tl.constexpr,  # unread, but part of Triton's cache key: see `call_triton`
) -> None:
    """One program scores every n-th tile of keys for one query, unless that query keeps all."""
    PAGE: tl.constexpr = keys.page_size
    row, token = tl.program_id(0).to(tl.int64), first_token + tl.program_id(0)
    table, length = place_of(batch, requests, token)
    if length <= TOPK:
        return
    column = tl.arange(0, max(triton.next_power_of_2(HEADS), 16))
    head = tl.minimum(column, HEADS - 1)
    queries = tl.load(row_pointers(q, token, head, keys.dim).T)
    weight = tl.load(row_pointers(weights, token, head, 1).T, column[None, :] < HEADS, other=0.0)

    of_keys = ranks.of_keys + row * ranks.width + tl.arange(0, KEYS)
    of_runs = ranks.of_runs + row * (ranks.width // RUN) + tl.arange(0, KEYS // RUN)
    for tile in range(tl.program_id(1), tl.cdiv(length, KEYS), tl.num_programs(1)):
        first = tl.cast(tile * KEYS, tl.int32)
        key = first + tl.arange(0, KEYS)
        if PAGE % KEYS == 0:
            page = tl.load(table + first // PAGE)
            within = tl.multiple_of(first % PAGE, KEYS) + tl.arange(0, KEYS)
        else:
            page = tl.load(table + tl.minimum(key, length - 1) // PAGE)
            within = key % PAGE
        keys_at, scales_at = index_key_pointers(keys, page, within)
        scale = tl.load(scales_at)
        products = tl.dot(tl.load(keys_at), queries)
        score = tl.sum(tl.maximum(products, 0.0) * weight, 1) * scale
        rank = tl.where(key < length, _rank(score), LOWEST_RANK)
        tl.store(of_keys + first, rank)
        tl.store(of_runs + tile * (KEYS // RUN), tl.max(tl.reshape(rank, [KEYS // RUN, RUN]), 1))


def score_keys(
    ranks: Ranks,
    q: torch.Tensor,
    weights: torch.Tensor,
    keys: IndexKeys,
    batch: Requests,
    tokens: range,
    topk: int,
    splits: int,
    config: KernelConfig,
) -> None:
    arguments = ranks, rows(q), rows(weights[..., None]), keys, batch, len(batch.seq_lens)
    constants = q.shape[1], topk, config.keys, config.lds
    launch(index_score_kernel, (len(tokens), splits), config, *arguments, tokens.start, *constants)
