"""DSA's indexer in vLLM: the op that stands in for vLLM's."""

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context

from nsa_backend import IndexCache
from nsa_backend._serving import Dsa

from .backend import IndexerBackend

_OP = "nsa_rocm::run_indexer"
_caches = WeakIdKeyDictionary()


@torch.library.custom_op(_OP, mutates_args=["indices"], tags=[torch.Tag.cudagraph_unsafe])
@eager_break_during_capture
def _run_indexer(
    indices: torch.Tensor, q: torch.Tensor, k: torch.Tensor, weights: torch.Tensor, cache_name: str
) -> None:
    """Store the step's keys, and list each query's top-k in the first rows of `indices`.

    Every step launches the same kernels, so the first step of vLLM's warm-up compiles them all.
    """
    context = get_forward_context()
    if not isinstance(context.attn_metadata, dict):  # vLLM is measuring memory, or warming up
        return
    metadata, pool = (
        context.attn_metadata[cache_name],
        context.no_compile_layers[cache_name].kv_cache,
    )
    if (cache := _caches.get(pool)) is None:
        cache = _caches[pool] = IndexCache(pool)
    if tokens := metadata.num_actual_tokens:
        Dsa.store_index_keys(cache, k.contiguous(), metadata.slot_mapping[:tokens])
        Dsa.select(
            indices[:tokens], q[:tokens], weights[:tokens].float(), cache, metadata.decode.batch
        )


class Indexer(torch.nn.Module):
    """The part of an indexer that follows its projections, with the arguments of vLLM's."""

    is_ours = True

    def __init__(
        self,
        k_cache: Any,
        quant_block_size: int,
        scale_fmt: str,
        topk_tokens: int,
        head_dim: int,
        max_model_len: int,
        max_total_seq_len: int,
        topk_indices_buffer: torch.Tensor,
    ) -> None:
        super().__init__()
        self._cache_name, self.topk_indices_buffer = k_cache.prefix, topk_indices_buffer
        k_cache.get_attn_backend = lambda: IndexerBackend
        splitting_ops = get_current_vllm_config().compilation_config.splitting_ops
        if splitting_ops and _OP not in splitting_ops:  # it reads the batch, as attention does
            splitting_ops.append(_OP)

    def forward(
        self, hidden_states: torch.Tensor, q: torch.Tensor, k: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        _run_indexer(self.topk_indices_buffer, q, k, weights, self._cache_name)
        return self.topk_indices_buffer


def indexer_class(_: type) -> type:
    return Indexer
