"""Multi-head latent attention (MLA), in which all heads derive their keys and values from a latent.

It has two forms, which give the same result. In the *absorbed* form the projections are moved into
the queries and the output, so that every head attends to the latents themselves. In the *expanded*
form the keys and values are computed first, which takes fewer products if the queries are many.
"""

from dataclasses import dataclass

import torch

from nsa_backend._core.batch import BatchMetadata
from nsa_backend._core.latent_cache import LatentCache, PackedLatentCache
from nsa_backend._core.layer_spec import LayerSpec, Limits
from nsa_backend._core.method import Method, Plan
from nsa_backend._triton import MlaPlan
from nsa_kernels.common.gpus import Gpu

from .paths import path_for, store_parts


@dataclass(frozen=True)
class MlaConfig:
    absorbed: bool = True


class Mla(Method[MlaConfig], config=MlaConfig):
    name = "mla"
    selects = False
    only_launches = True

    def plan(self, batch: BatchMetadata, layer: LayerSpec, tokens: int) -> Plan:
        return path_for(batch.seq_lens.device).MlaPlan(batch, layer, tokens, self.config.absorbed)

    def workspace_bytes(self, gpu: Gpu, layer: LayerSpec, limits: Limits) -> int:
        return MlaPlan.workspace_bytes(gpu, layer, limits, self.config.absorbed)

    def describe(self) -> str:
        return "exact latent attention (MLA)"


ABSORBED, EXPANDED = Mla(MlaConfig(absorbed=True)), Mla(MlaConfig(absorbed=False))


def store_latents(
    cache: LatentCache, latents: torch.Tensor, rotary: torch.Tensor, slots: torch.Tensor
) -> None:
    """Write one token for each slot, from its two parts [tokens, size]."""
    if isinstance(cache, PackedLatentCache):
        path_for(cache.device).write_packed_latents(cache._view, latents, rotary, slots)
        return
    second = rotary if rotary.shape[1] else latents
    store_parts(ABSORBED, cache._parts, latents[:, None], second[:, None], slots)
