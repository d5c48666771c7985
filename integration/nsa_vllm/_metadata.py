"""vLLM's batch, translated into the library's `Step`."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from vllm.config import VllmConfig
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    max_decode_query_len,
)
from vllm.v1.kv_cache_interface import AttentionSpec

from nsa_backend._layer import SharedStep
from nsa_backend._step import Step

from ._settings import server_config


@dataclass
class NSARocmMetadata:
    step: SharedStep
    num_actual_tokens: int


class NSARocmMetadataBuilder(AttentionMetadataBuilder):
    """Passes on vLLM's persistent buffers as they are, so a graph replays on their live values."""

    _cudagraph_support: ClassVar[Any] = AttentionCGSupport.ALWAYS

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._generating_len = max_decode_query_len(vllm_config)
        self._generating = None
        if server_config().selection is not None:
            largest_graph = vllm_config.compilation_config.max_cudagraph_capture_size or 0
            requests = max(vllm_config.scheduler_config.max_num_seqs, largest_graph)
            self._generating = torch.zeros(requests, dtype=torch.bool, device=device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> NSARocmMetadata:
        batch = common_attn_metadata
        if batch.causal is not True:
            raise NotImplementedError("nsa_rocm does not support non-causal attention yet")
        step = Step(
            batch.block_table_tensor,
            batch.query_start_loc,
            batch.seq_lens[: batch.num_reqs],
            batch.max_query_len,
            generating=self._upload_generating(batch),
            generating_len=self._generating_len,
        )
        return NSARocmMetadata(SharedStep(step), batch.num_actual_tokens)

    def _upload_generating(self, batch: CommonAttentionMetadata) -> torch.Tensor | None:
        """A prompt's last token can replay a decode graph, so the device must be told which is which."""
        if self._generating is None:
            return None
        flags = torch.zeros(batch.num_reqs, dtype=torch.bool)
        if batch.is_prefilling is not None:
            known = batch.is_prefilling[: batch.num_reqs]
            flags[: len(known)] = ~known
        return async_tensor_h2d(flags, out=self._generating[: batch.num_reqs])
