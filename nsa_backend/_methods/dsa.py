"""DeepSeek's sparse attention (DSA): latent attention over the keys that an indexer ranks highest.

The indexer has a few heads and a small cache of its own. It lists each query's top-k positions, and
later layers may use the same lists.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

from nsa_backend._core.arguments import require_count
from nsa_backend._core.batch import BatchMetadata
from nsa_backend._core.latent_cache import IndexCache
from nsa_backend._core.layer_spec import LayerSpec, Limits
from nsa_backend._core.method import CheckpointMethod, Plan
from nsa_backend._triton import DsaPlan, indexer
from nsa_kernels.common.gpus import Gpu

from .paths import path_for

MOST_TOPK, MOST_INDEX_HEADS = 4096, 128


@dataclass(frozen=True)
class DsaConfig:
    topk: int = 2048
    packed: bool = False  # whether the cache is a `PackedLatentCache`

    def __post_init__(self) -> None:
        require_count("topk", self.topk, 1)
        if self.topk > MOST_TOPK:
            raise ValueError(f"DSA keeps at most {MOST_TOPK} keys, not {self.topk}")


class Dsa(CheckpointMethod[DsaConfig], config=DsaConfig):
    """Absorbed MLA over `token_indices` [tokens, topk], as `select` writes them."""

    name = "dsa"
    inputs = ("token_indices",)
    only_launches = True
    has_dense_form = False

    @classmethod
    def recognises(cls, checkpoint: Any) -> bool:
        return all(getattr(checkpoint, key, None) for key in ("kv_lora_rank", "index_topk"))

    @classmethod
    def from_checkpoint(cls, checkpoint: Any, settings: Mapping[str, Any]) -> Self:
        return cls(DsaConfig(checkpoint.index_topk))

    @property
    def selects_from(self) -> int:
        return self.config.topk + 1

    @staticmethod
    def store_index_keys(cache: IndexCache, keys: torch.Tensor, slots: torch.Tensor) -> None:
        path_for(cache.device).write_index_keys(cache, keys, slots)

    @staticmethod
    def select(
        indices: torch.Tensor,
        q: torch.Tensor,
        weights: torch.Tensor,
        cache: IndexCache,
        batch: BatchMetadata,
    ) -> None:
        """Run the indexer, for q [tokens, heads, dim] in fp8 and float32 weights [tokens, heads].

        A row of `indices` gets the query's top-k positions in rising order, and then -1.
        """
        if q.shape[1] > MOST_INDEX_HEADS:
            raise ValueError(f"an indexer has at most {MOST_INDEX_HEADS} heads, not {q.shape[1]}")
        path_for(cache.device).select_tokens(indices, q, weights, cache, batch)

    def plan(self, batch: BatchMetadata, layer: LayerSpec, tokens: int) -> Plan:
        path, config = path_for(batch.seq_lens.device), self.config
        return path.DsaPlan(batch, layer, tokens, config.topk, config.packed)

    def workspace_bytes(self, gpu: Gpu, layer: LayerSpec, limits: Limits) -> int:
        topk = self.config.topk
        ranks = indexer.workspace_bytes(limits.tokens, limits.max_len, topk)
        return max(ranks, DsaPlan.workspace_bytes(gpu, layer, limits, topk))

    def describe(self) -> str:
        return f"DeepSeek's sparse attention (DSA) as trained, over the top {self.config.topk} keys"
