"""Launch the kernels of DSA's indexer: write its keys, score them, and take each query's top-k."""

import torch
import triton

from nsa_backend._core.batch import BatchMetadata
from nsa_backend._core.cache_view import CacheView
from nsa_backend._core.latent_cache import IndexCache
from nsa_kernels.cache import index_keys
from nsa_kernels.cache.packed_latents import write_packed
from nsa_kernels.common.gpus import gpu_of
from nsa_kernels.common.kernel_config import ConfigKey, KernelConfig, Shape
from nsa_kernels.scheduling.tokens import Requests
from nsa_kernels.selection.index_scores import RUN, Ranks, score_keys
from nsa_kernels.selection.token_topk import take_topk

from .tuning import config_for

RANK_BYTES = 512 << 20
"""The cap on the workspace for the keys' ranks. Queries that do not fit take further passes."""

_WIDTH_UNIT = 256  # whole tiles, and a multiple of 16 runs
_LEAST_SPLITS = 4  # of a query's keys, so that one long context does not hold up a large batch


def requests_of(batch: BatchMetadata) -> Requests:
    table = batch.block_table
    assert table is not None
    return Requests(table, table.stride(0), batch.query_start, batch.seq_lens)


def _config(variant: str, cache: IndexCache) -> KernelConfig:
    return config_for(gpu_of(cache.device), ConfigKey(variant, Shape(cache.dim, cache.dim, 2, 2)))


def _pass_shape(tokens: int, max_len: int, topk: int) -> tuple[int, tuple[int, int, int]]:
    """The queries of one pass, and the widths of their rows in `Ranks`."""
    width = triton.cdiv(max_len, _WIDTH_UNIT) * _WIDTH_UNIT
    widths = width, width // RUN.value, topk
    return max(1, min(tokens, RANK_BYTES // (4 * sum(widths)))), widths


def workspace_bytes(tokens: int, max_len: int, topk: int) -> int:
    rows, widths = _pass_shape(tokens, max_len, topk)
    return 4 * rows * sum(widths)


def write_index_keys(cache: IndexCache, keys: torch.Tensor, slots: torch.Tensor) -> None:
    index_keys.write_index_keys(cache._paged, keys, slots, _config("index_write", cache))


def write_packed_latents(
    cache: CacheView, latents: torch.Tensor, rotary: torch.Tensor, slots: torch.Tensor
) -> None:
    config = config_for(gpu_of(cache.device), ConfigKey("packed_write", Shape(128, 128, 2, 2)))
    write_packed(cache.paged[0], latents, rotary, slots, config)


def select_tokens(
    indices: torch.Tensor,
    q: torch.Tensor,
    weights: torch.Tensor,
    cache: IndexCache,
    batch: BatchMetadata,
) -> Ranks:
    """Fill `indices`. The workspace that this returns has the ranks of the last pass."""
    requests, topk, config = requests_of(batch), indices.shape[1], _config("index_score", cache)
    rows, widths = _pass_shape(len(q), requests.block_table.shape[1] * cache.page_size, topk)
    of_keys, of_runs, best_runs = (indices.new_empty(rows, width) for width in widths)
    ranks, wave = Ranks(of_keys, of_runs, best_runs, widths[0]), gpu_of(q.device).units
    for first in range(0, len(q), rows):
        tokens = range(first, min(first + rows, len(q)))
        splits = max(wave * config.per_unit // len(tokens), _LEAST_SPLITS)
        score_keys(ranks, q, weights, cache._paged, requests, tokens, topk, splits, config)
        take_topk(indices, ranks, requests, tokens, _config("token_topk", cache))
    return ranks
