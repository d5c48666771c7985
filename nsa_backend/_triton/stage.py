"""`Stage`, one part of a plan, and what a stage is given: the step, and then each layer's call."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import torch

from nsa_backend._core.batch import BatchMetadata
from nsa_backend._core.cache_view import CacheView
from nsa_backend._core.layer_spec import LayerSpec
from nsa_kernels.attention.mask import Mask
from nsa_kernels.attention.output import Output
from nsa_kernels.common.addressing import Context
from nsa_kernels.common.gpus import Gpu
from nsa_kernels.common.kernel_config import ConfigKey, KernelConfig
from nsa_kernels.common.score_mod import ScoreMod
from nsa_kernels.common.work_list import LARGEST_TARGET, UNBOUNDED, WorkList
from nsa_kernels.configs.shipped import shape_of
from nsa_kernels.scheduling.routing import Routing
from nsa_kernels.scheduling.schedule import ScheduleRequest
from nsa_kernels.variants import PROMPT_END_LEN

from .tuning import config_for


class Step:
    """What the host knows of one engine step, for one kind of layer. It reads no length."""

    def __init__(self, gpu: Gpu, batch: BatchMetadata, layer: LayerSpec, tokens: int) -> None:
        self.gpu, self.batch, self.layer, self.tokens = gpu, batch, layer, tokens
        self.requests, self.paged = len(batch.seq_lens), batch.block_table is not None
        self.shape = shape_of(layer.dims, layer.query_bytes, layer.cache_bytes)

    @property
    def max_len(self) -> int:
        """The longest context that the block table can address."""
        assert self.batch.block_table is not None
        return self.batch.block_table.shape[1] * self.layer.page_size

    def may_reach(self, length: int) -> bool:
        """Whether some context may be that long.

        Only a step with a prompt is told apart. It runs eagerly, so each launch costs host time.
        """
        return self.batch.max_seq_len >= length or self.batch.max_query_len < PROMPT_END_LEN

    def config(self, variant: str, rows: int = 0) -> KernelConfig:
        return config_for(self.gpu, ConfigKey(variant, self.shape, rows), self.paged)

    def items_to_fill(self, config: KernelConfig, programs_per_head: int = 1) -> int:
        """How many work items fill the GPU. The scheduler makes KV splits until it has as many."""
        items = self.gpu.units * config.per_unit // (self.layer.kv_heads * programs_per_head)
        return min(max(1, items), LARGEST_TARGET)

    def packed_jobs(self, rows: int) -> int:
        """A bound on the jobs, if each request's rows are packed into tiles of `rows`."""
        return self.tokens * self.layer.group // rows + self.requests + 1

    def short_len(self, fit: int) -> int:
        """The most queries of a *short run*, if `fit` of them fit a tile.

        It is UNBOUNDED if every run is surely short, and 0 if none is, so that a plan can leave
        out the stage that would be empty.
        """
        if self.batch.max_query_len <= fit:
            return UNBOUNDED
        return 0 if self.requests == 1 else fit


class Call(NamedTuple):
    """One layer's tensors, as the kernels take them."""

    out: Output
    q: torch.Tensor
    cache: CacheView
    context: Context
    mask: Mask
    score_mod: ScoreMod
    counters: torch.Tensor | None  # all of the method's, or only the first
    inputs: Mapping[str, torch.Tensor]  # those that `Method.inputs` names

    @property
    def counts_everything(self) -> bool:
        return self.counters is not None and self.counters.numel() > 1


class Buffer(NamedTuple):
    """A part of a stage's workspace. Each call allocates it anew."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def new(self, call: Call) -> torch.Tensor:
        return call.q.new_empty(self.shape, dtype=self.dtype)


def nbytes(*buffers: Buffer) -> int:
    return sum(buffer.nbytes for buffer in buffers)


class Launch:
    """A kernel launch that takes its work from the scheduler."""

    work: WorkList  # which the plan fills in, from `request`

    def __init__(self, config: KernelConfig, request: ScheduleRequest) -> None:
        self.config, self.request = config, request


class Stage(ABC):
    """One part of a step: its requests to the scheduler, its workspace and its launches.

    A constructor only works out sizes. So the same code sizes the workspace for an engine's memory
    profiler, on a step that has no data.
    """

    @classmethod
    def if_needed(cls, step: Step, *settings: Any) -> Self | None:
        """The stage, or None if it surely has no work in the step."""
        return cls(step, *settings) if cls.is_needed(step) else None  # type: ignore[call-arg]

    @staticmethod
    def is_needed(step: Step) -> bool:
        return True

    def route(self, routing: Routing) -> Routing:
        """Tell the scheduler which queries to take from the other stages. It may launch kernels."""
        return routing

    @property
    @abstractmethod
    def scheduled(self) -> list[Launch]:
        """The launches that need a work list."""

    @property
    @abstractmethod
    def workspace_bytes(self) -> int:
        """The most that its buffers hold at one time."""

    @abstractmethod
    def run(self, call: Call) -> None:
        """Write the output of the stage's queries."""
