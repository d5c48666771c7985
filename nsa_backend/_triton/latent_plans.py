"""The plans of MLA and DSA. Their keys' size is no power of two, so they are read in two parts."""

from typing import Any

import triton

from nsa_backend._core.batch import BatchMetadata
from nsa_backend._core.latent_cache import ROPE_DIMS
from nsa_backend._core.layer_spec import LayerSpec, Limits
from nsa_kernels.common.gpus import Gpu, gpu_of
from nsa_kernels.common.launch import constant
from nsa_kernels.scheduling.tokens import Requests, as_own_requests

from .indexer import requests_of
from .stage import Call, Stage, Step
from .staged_plan import StagedPlan
from .stages.latent import ExpandedPrefill, LatentCascade, LatentDecode, ListedTokens


def _first_part(layer: LayerSpec, absorbed: bool) -> LayerSpec:
    """The layer with only the first part of its keys, or with all if no cut spares any padding."""
    key_dim, value_dim = layer.dims
    first = value_dim if absorbed else triton.next_power_of_2(key_dim + 1) // 2
    return layer._replace(dims=(first, value_dim)) if key_dim - first in ROPE_DIMS else layer


class _TwoPartPlan(StagedPlan):
    _packed = False

    def __init__(
        self, batch: BatchMetadata, layer: LayerSpec, tokens: int, absorbed: bool, *settings: Any
    ) -> None:
        first = _first_part(layer, absorbed)
        self._rest, self._absorbed = layer.dims[0] - first.dims[0], absorbed
        super().__init__(batch, first, tokens, *settings)

    def call(self, *arguments: Any, **inputs: Any) -> Call:
        call = super().call(*arguments, **inputs)
        k, rest = call.context.k, None
        if self._rest:
            first, more = constant(self._step.layer.dims[0]), constant(self._rest)
            rest = k._replace(dim=more, padded_dim=more, first_channel=first)
            k = k._replace(dim=first, padded_dim=first)
        parts = dict(k=k, rest=rest, latent=constant(self._absorbed), packed=constant(self._packed))
        return call._replace(context=call.context._replace(**parts))


class MlaPlan(_TwoPartPlan):
    def __init__(self, batch: BatchMetadata, layer: LayerSpec, tokens: int, absorbed: bool) -> None:
        super().__init__(batch, layer, tokens, absorbed, absorbed)

    @staticmethod
    def list_stages(step: Step, absorbed: bool) -> list[Stage | None]:
        if absorbed:
            return [LatentCascade.if_needed(step) or LatentDecode(step)]
        return [ExpandedPrefill(step)]

    @classmethod
    def workspace_bytes(cls, gpu: Gpu, layer: LayerSpec, limits: Limits, *settings: Any) -> int:
        return super().workspace_bytes(gpu, _first_part(layer, *settings), limits, *settings)


class DsaPlan(_TwoPartPlan):
    """Launches `token_lengths` when planning, which makes each query a request of its own."""

    def __init__(
        self, batch: BatchMetadata, layer: LayerSpec, tokens: int, topk: int, packed: bool
    ) -> None:
        self._packed = packed
        step = Step(gpu_of(batch.seq_lens.device), batch, _first_part(layer, True), tokens)
        requests = requests_of(batch)
        starts, lengths = as_own_requests(requests, tokens, topk, step.config("token_lengths"))
        own = batch._replace(
            query_start=starts, seq_lens=lengths, max_query_len=1, max_decode_len=1
        )
        super().__init__(own, layer, tokens, True, topk, requests)

    @staticmethod
    def list_stages(step: Step, topk: int, requests: Requests | None) -> list[Stage | None]:
        return [ListedTokens(step, topk, requests)]

    @classmethod
    def workspace_bytes(cls, gpu: Gpu, layer: LayerSpec, limits: Limits, *settings: Any) -> int:
        return super().workspace_bytes(gpu, _first_part(layer, True), limits, *settings, None)
