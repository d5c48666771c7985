"""Exact attention: every query attends to all the keys that its mask allows."""

from types import NoneType

from nsa_backend._core.batch import BatchMetadata
from nsa_backend._core.layer_spec import LayerSpec, Limits
from nsa_backend._core.method import Method, Plan
from nsa_backend._triton import ExactPlan
from nsa_kernels.common.gpus import Gpu

from .paths import path_for


class Exact(Method[None], config=NoneType):
    name = "exact"
    selects = False
    only_launches = True

    def plan(self, batch: BatchMetadata, layer: LayerSpec, tokens: int) -> Plan:
        return path_for(batch.seq_lens.device).ExactPlan(batch, layer, tokens)

    def workspace_bytes(self, gpu: Gpu, layer: LayerSpec, limits: Limits) -> int:
        return ExactPlan.workspace_bytes(gpu, layer, limits)

    def describe(self) -> str:
        return "exact attention"


EXACT = Exact(None)
