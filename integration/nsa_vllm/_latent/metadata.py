"""vLLM's batch, divided between the two forms of latent attention."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    max_decode_query_len,
)
from vllm.v1.attention.backends.utils import split_decodes_and_prefills

from nsa_backend._serving import BatchMetadata, Expansion, PlanCache

LONGEST_ABSORBED = 64
"""With more queries than about this, expanding their context takes fewer products."""


@dataclass
class LatentMetadata:
    """One step's batch. vLLM calls its first requests *decodes*, and runs them absorbed."""

    decode: PlanCache
    expansion: Expansion | None
    # For vLLM's own code.
    num_decodes: int
    num_prefills: int
    num_decode_tokens: int
    num_actual_tokens: int
    slot_mapping: torch.Tensor
    prefill: None = None


class DsaMetadataBuilder(AttentionMetadataBuilder):
    """Every query is absorbed, since each has keys of its own."""

    _cudagraph_support: ClassVar[Any] = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(
        self,
        kv_cache_spec: Any,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._decode_len = max_decode_query_len(vllm_config)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> LatentMetadata:
        batch = common_attn_metadata
        if batch.causal is not True:
            raise ValueError("nsa_rocm's latent attention (MLA) is causal, and this batch is not")
        requests, tokens, longest, expansion = self._divide(batch)
        absorbed = BatchMetadata(
            batch.block_table_tensor[:requests],
            batch.query_start_loc[: requests + 1],
            batch.seq_lens[:requests],
            longest,
            max_decode_len=self._decode_len,
        )
        counts = requests, batch.num_reqs - requests, tokens, batch.num_actual_tokens
        return LatentMetadata(PlanCache(absorbed), expansion, *counts, batch.slot_mapping)

    def _divide(self, batch: CommonAttentionMetadata) -> tuple[int, int, int, Expansion | None]:
        """The absorbed requests, their tokens and their longest run, and the rest of the batch."""
        return batch.num_reqs, batch.num_actual_tokens, int(batch.max_query_len), None

    def update_draft_decode_metadata(self, metadata: LatentMetadata) -> None:
        """Nothing to do: every forward pass plans again, from the live lengths."""


class MlaMetadataBuilder(DsaMetadataBuilder):
    """The runner sorts a batch's prompts by their queries, so the long runs are at its end."""

    def _divide(self, batch: CommonAttentionMetadata) -> tuple[int, int, int, Expansion | None]:
        longest = max(LONGEST_ABSORBED, self._decode_len)
        requests, prompts, tokens, _ = split_decodes_and_prefills(batch, longest)
        if not prompts:
            return super()._divide(batch)
        queries = batch.query_start_loc_cpu[: batch.num_reqs + 1].diff().tolist()
        contexts = batch.seq_lens_cpu_upper_bound.tolist()  # which for a prompt is exact
        lengths = [(queries[nth], contexts[nth]) for nth in range(requests, batch.num_reqs)]
        layer = self.vllm_config.compilation_config.static_forward_context[self.layer_names[0]]
        table, page_size = batch.block_table_tensor[requests:], layer.kv_cache.shape[1]
        expansion = Expansion(table, lengths, page_size, layer.impl.expanded)
        return requests, tokens, max(queries[:requests], default=0), expansion
