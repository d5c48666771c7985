"""Attention within blocks that the caller chose, which is NSA's selected branch on its own."""

from dataclasses import dataclass

from nsa_backend._core.batch import BatchMetadata
from nsa_backend._core.layer_spec import LayerSpec
from nsa_backend._core.method import Method, Plan
from nsa_kernels.common.block_indices import TopK

from .paths import path_for


@dataclass(frozen=True)
class GivenConfig:
    block_size: int
    count: int  # the blocks that the caller names for each query and KV head


class Given(Method[GivenConfig], config=GivenConfig):
    """Attention within `block_indices` [tokens, kv_heads, count]. It returns the log-sum-exp."""

    name = "given"
    inputs = ("block_indices",)

    def plan(self, batch: BatchMetadata, layer: LayerSpec, tokens: int) -> Plan:
        topk = self.config.count + 1  # a list also holds each query's own block
        rule = TopK(self.config.block_size, topk, sink_blocks=0, local=1, selects_from=0)
        batch = batch._replace(with_lse=True)
        return path_for(batch.seq_lens.device).GivenPlan(batch, layer, tokens, rule)
