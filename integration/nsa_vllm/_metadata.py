"""vLLM's batch, translated into the library's `Step`."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    max_decode_query_len,
)
from vllm.v1.attention.backends.utils import fill_mm_prefix_query_ranges
from vllm.v1.kv_cache_interface import AttentionSpec

from nsa_backend import SparseConfig
from nsa_backend._layer import SharedStep
from nsa_backend._step import Step

from ._settings import server_config


@dataclass
class NSARocmMetadata:
    shared: SharedStep
    # For vLLM's own code, such as cross attention and connectors.
    num_actual_tokens: int
    slot_mapping: torch.Tensor


class NSARocmMetadataBuilder(AttentionMetadataBuilder):
    """A step holds only persistent buffers, so a graph replays on their live values."""

    _cudagraph_support: ClassVar[Any] = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._generating_len = max_decode_query_len(vllm_config)
        largest_graph = vllm_config.compilation_config.max_cudagraph_capture_size or 0
        tokens = max(vllm_config.scheduler_config.max_num_batched_tokens, largest_graph)
        self._generating = self._spans = None
        if isinstance(server_config().selection, SparseConfig):
            self._generating = torch.zeros(tokens, dtype=torch.bool, device=device)
        if vllm_config.model_config.is_mm_prefix_lm:
            self._spans = torch.full((tokens, 2), -1, dtype=torch.int32, device=device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> NSARocmMetadata:
        batch = common_attn_metadata
        step = Step(
            batch.block_table_tensor,
            batch.query_start_loc,
            batch.seq_lens[: batch.num_reqs],
            batch.max_query_len,
            generating=self._upload_generating(batch),
            generating_len=self._generating_len,
            causal=batch.causal,
            spans=self._upload_spans(batch),
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
        )
        return NSARocmMetadata(SharedStep(step), batch.num_actual_tokens, batch.slot_mapping)

    def update_draft_decode_metadata(self, metadata: NSARocmMetadata) -> None:
        """Nothing to do: every forward pass plans again, from the live lengths."""

    def _upload_generating(self, batch: CommonAttentionMetadata) -> torch.Tensor | None:
        """A prompt's last token can replay a decode graph, so the device has to be told."""
        if self._generating is None:
            return None
        flags = torch.zeros(batch.num_reqs, dtype=torch.bool)
        if batch.is_prefilling is not None:
            known = batch.is_prefilling[: batch.num_reqs]
            flags[: len(known)] = ~known
        return async_tensor_h2d(flags, out=self._generating[: batch.num_reqs])

    def _upload_spans(self, batch: CommonAttentionMetadata) -> torch.Tensor | None:
        """For each token, the image that it belongs to and sees all of."""
        if self._spans is None:
            return None
        spans = np.full((batch.num_actual_tokens, 2), -1, dtype=np.int32)
        starts, lengths = batch.query_start_loc_cpu, batch.seq_lens_cpu_upper_bound
        fill_mm_prefix_query_ranges(spans, batch.mm_req_doc_ranges, starts, lengths)
        self._spans[len(spans) :] = -1
        async_tensor_h2d(spans, out=self._spans[: len(spans)])
        return self._spans
