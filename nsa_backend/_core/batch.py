"""Batch metadata: what an engine's scheduler tells every layer about one step."""

from typing import NamedTuple

import torch

GENERATING_LEN = 8
"""Unless the caller says otherwise, a request of at most this many queries is generating."""

MAX_CONTEXT = 1 << 24
"""The most tokens that a row of the block table may address."""


class BatchMetadata(NamedTuple):
    """One batch of requests, with nothing that differs from layer to layer.

    The tensors stay on the device, so a CUDA graph replays on their live values.
    """

    block_table: torch.Tensor | None  # [requests, max_pages]; None if page i is token i of q
    query_start: torch.Tensor  # [requests + 1]
    seq_lens: torch.Tensor  # [requests]
    max_query_len: int  # an upper bound
    is_decode: torch.Tensor | None = None  # [requests] bool: past the prompt; None for all
    max_decode_len: int = GENERATING_LEN  # a request with more queries is never generating
    causal: bool | torch.Tensor = True  # for all requests, or [requests] bool
    spans: torch.Tensor | None = None  # [tokens, 2] int32: as in `nsa_kernels.attention.mask`
    batch_invariant: bool = False  # whether a query's bits must not depend on the other requests
    with_lse: bool = False  # whether a plan must return the log-sum-exp
    exact: bool = False  # whether even the layers that can select attend to every key
    force_exact: torch.Tensor | None = None  # [requests] bool: the same, for single requests
    max_seq_len: int = MAX_CONTEXT  # an upper bound, which spares a plan the stages beyond it
