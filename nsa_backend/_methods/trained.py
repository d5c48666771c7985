"""What NSA and InfLLM-V2 share: every query selects, and scores blocks by their means."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch

from nsa_backend._core.batch import BatchMetadata
from nsa_backend._core.cache_view import CacheView, plain_runs
from nsa_backend._core.layer_spec import LayerSpec, Limits, MeanScoring
from nsa_backend._core.method import CheckpointMethod, Config, Plan
from nsa_backend._core.summary import Dims, SummaryFormat
from nsa_backend._triton import TrainedPlan
from nsa_kernels.cache.means import QUARTERS
from nsa_kernels.common.addressing import Paged, paged
from nsa_kernels.common.gpus import Gpu
from nsa_kernels.common.score_mod import ScoreMod

from .paths import path_for

WIDEST_TRAINED_HEAD = 256


def check_trained_heads(dims: Dims) -> None:
    if max(dims) > WIDEST_TRAINED_HEAD:
        raise ValueError(
            f"NSA and InfLLM-V2 take heads of at most {WIDEST_TRAINED_HEAD}, not {max(dims)}"
        )


@dataclass(frozen=True)
class MeansFormat(SummaryFormat):
    """A block's mean key, and then its mean value or the mean key of each of its quarters.

    The means are of the stored numbers, so the cache's scales apply to them too.
    """

    quarters: bool = False

    def dtype(self, cache_dtype: torch.dtype) -> torch.dtype:
        return torch.float16 if cache_dtype.itemsize == 1 else cache_dtype

    def elements(self, dims: Dims) -> int:
        return (1 + QUARTERS.value) * dims[0] if self.quarters else sum(dims)

    def kernel_view(
        self, rows: torch.Tensor, dims: Dims, scales: tuple[Any, Any]
    ) -> tuple[Paged, Paged]:
        """The means as a cache with one token for each block. Quarters have no values."""
        keys = rows[..., : dims[0]]
        values = keys if self.quarters else rows[..., dims[0] :]
        return paged(plain_runs(keys), scales[0]), paged(plain_runs(values), scales[1])

    def check_shape(self, page_size: int, dims: Dims) -> None:
        super().check_shape(page_size, dims)
        check_trained_heads(dims)


class Trained(CheckpointMethod[Config]):
    only_launches = True
    quarters: ClassVar[bool]
    """Whether blocks are scored by their quarters, as in InfLLM-V2, or whole, as in NSA."""

    @property
    def branch_window(self) -> int:
        """The keys of the sliding-window branch, or 0 if there is none."""
        return 0

    @cached_property
    def scoring(self) -> MeanScoring:
        config: Any = self.config
        return MeanScoring(config._rule, self.quarters, self.branch_window)

    @cached_property
    def summary(self) -> MeansFormat:
        return MeansFormat(self.scoring.rule.block, self.quarters)

    def check_model(self, kv_heads: int, ranks: int, window: int | None) -> None:
        if ranks > kv_heads:
            raise ValueError(
                "the query heads of a KV head select blocks together, so they must stay on one "
                f"GPU: lower --tensor-parallel-size from {ranks} to at most {kv_heads}"
            )
        if window is not None:
            raise ValueError(
                "NSA and InfLLM-V2 are not defined with a sliding_window: remove it from the config"
            )

    def check_layer(self, score_mod: ScoreMod) -> None:
        for name in "softcap", "alibi_slopes", "sinks":
            if getattr(score_mod, name) is not None:
                raise ValueError(f"NSA and InfLLM-V2 are not defined with {name}")

    def summarise(self, cache: CacheView, slots: torch.Tensor) -> None:
        path_for(cache.device).write_means(cache, slots, self.quarters)

    def plan(self, batch: BatchMetadata, layer: LayerSpec, tokens: int) -> Plan:
        return path_for(batch.seq_lens.device).TrainedPlan(batch, layer, tokens, self.scoring)

    def workspace_bytes(self, gpu: Gpu, layer: LayerSpec, limits: Limits) -> int:
        return TrainedPlan.workspace_bytes(gpu, layer, limits, self.scoring)
