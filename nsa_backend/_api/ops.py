"""The custom ops that `torch.compile` traces in the place of `write_kv` and `paged_attention`.

When the graph runs, each op calls its public function, with all of its checks.
"""

from typing import Any, cast

import torch
from torch import Tensor

from . import paged
from .op_arguments import unpack_cache, unpack_config


@torch.library.custom_op("nsa_rocm::write_kv", mutates_args=["storages"])
def _write_kv(
    storages: list[Tensor],
    places: list[int],
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    made_for: list[float],
    k: Tensor,
    v: Tensor,
    slots: Tensor,
) -> None:
    paged.write_kv(unpack_cache(storages, places, k_scale, v_scale, made_for), k, v, slots)


@torch.library.custom_op("nsa_rocm::paged_attention", mutates_args=["output", "sparse_count"])
def _paged_attention(
    q: Tensor,
    return_lse: bool,
    storages: list[Tensor],
    places: list[int],
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    made_for: list[float],
    block_table: Tensor,
    query_start: Tensor,
    seq_lens: Tensor,
    max_query_len: int | None,
    scale: float | None,
    scale_tensor: Tensor | None,
    softcap: float | None,
    softcap_tensor: Tensor | None,
    window: int | None,
    sinks: Tensor | None,
    alibi_slopes: Tensor | None,
    sparse: list[float],
    gates: Tensor | None,
    generating: Tensor | None,
    sparse_count: Tensor | None,
    output: Tensor,
    causal: bool,
) -> Tensor:
    """Fills `output`, and returns the log-sum-exp, or an empty tensor unless `return_lse`."""
    cache = unpack_cache(storages, places, k_scale, v_scale, made_for)
    result = paged.paged_attention(
        q,
        cache,
        block_table,
        query_start,
        seq_lens,
        max_query_len,
        scale if scale_tensor is None else cast(float, scale_tensor),
        window,
        softcap if softcap_tensor is None else cast(float, softcap_tensor),
        sinks,
        alibi_slopes,
        unpack_config(sparse),
        gates,
        generating=generating,
        sparse_count=sparse_count,
        out=output,
        causal=causal,
        return_lse=return_lse,
    )
    return result[1] if return_lse else q.new_empty(0, dtype=torch.float32)


@_paged_attention.register_fake
def _empty_lse(q: Tensor, return_lse: bool, *rest: Any) -> Tensor:
    return q.new_empty(q.shape[:2] if return_lse else 0, dtype=torch.float32)


@torch.library.custom_op("nsa_rocm::refuse", mutates_args=["output"])
def _refuse(output: Tensor, is_type_error: bool, message: str) -> None:
    """Raise, when the graph runs, an error that was found while it was traced.

    Raised then, it would come out as PyTorch's own, or end the tracing of later calls.
    """
    raise (TypeError if is_type_error else ValueError)(message)
