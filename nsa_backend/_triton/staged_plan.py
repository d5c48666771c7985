"""A plan is a list of stages. It schedules them once for a step, and runs them for each layer."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from nsa_backend._core.batch import BatchMetadata
from nsa_backend._core.cache_view import CacheView
from nsa_backend._core.layer_spec import LayerSpec, Limits
from nsa_kernels.attention.mask import Mask
from nsa_kernels.attention.output import Output
from nsa_kernels.cache.sketch import BLOCK
from nsa_kernels.common.addressing import Context, rows
from nsa_kernels.common.gpus import Gpu, gpu_of
from nsa_kernels.common.launch import constant
from nsa_kernels.common.score_mod import LOG2_E, ScoreMod
from nsa_kernels.common.softmax import MIN_LOGIT
from nsa_kernels.scheduling import schedule
from nsa_kernels.scheduling.routing import Routing

from .stage import Call, Stage, Step


class StagedPlan(ABC):
    """One step's work on the Triton path. A subclass lists its stages."""

    @staticmethod
    @abstractmethod
    def list_stages(step: Step, *settings: Any) -> Sequence[Stage | None]:
        """The stages, in the order that they run. None stands for one that is not needed."""

    def __init__(self, batch: BatchMetadata, layer: LayerSpec, tokens: int, *settings: Any) -> None:
        self._step = step = Step(gpu_of(batch.seq_lens.device), batch, layer, tokens)
        self.stages = [stage for stage in self.list_stages(step, *settings) if stage]
        self._mask = Mask(
            window=constant(layer.window or 0),
            causal=constant(batch.causal is True),
            causal_requests=batch.causal if isinstance(batch.causal, torch.Tensor) else None,
            spans=batch.spans,
            spans_in_window=constant(layer.spans_in_window),
        )

        routing = Routing(batch.query_start, batch.seq_lens, tokens)
        for stage in self.stages:
            routing = stage.route(routing)
        launches = [launch for stage in self.stages for launch in stage.scheduled]
        scheduler = step.config("plan")  # the config of the kernel that writes the work lists
        work_lists = schedule.plan(routing, [launch.request for launch in launches], scheduler)
        for launch, work in zip(launches, work_lists, strict=True):
            launch.work = work

    def run(
        self,
        out: torch.Tensor,
        q: torch.Tensor,
        cache: CacheView,
        score_mod: ScoreMod,
        sparse_count: torch.Tensor | None = None,
        **inputs: torch.Tensor,
    ) -> torch.Tensor | None:
        call = self.call(out, q, cache, score_mod, sparse_count, **inputs)
        for stage in self.stages:
            stage.run(call)
        return None if call.out.lse is None else _natural_lse(call.out.lse)

    def call(
        self,
        out: torch.Tensor,
        q: torch.Tensor,
        cache: CacheView,
        score_mod: ScoreMod,
        sparse_count: torch.Tensor | None = None,
        **inputs: torch.Tensor,
    ) -> Call:
        """The arguments of `run`, as its stages take them."""
        batch, table = self._step.batch, self._step.batch.block_table
        lse = q.new_empty(q.shape[:2], dtype=torch.float32) if batch.with_lse else None
        stride, group = 0 if table is None else table.stride(0), constant(self._step.layer.group)
        context, output = Context(*cache.paged, table, stride, group, BLOCK), Output(rows(out), lse)
        return Call(output, q, cache, context, self._mask, score_mod, sparse_count, inputs)

    def stage(self, kind: type[Stage]) -> Any:
        """The first stage of that kind, or None. A check reads a stage's results through this."""
        return next((stage for stage in self.stages if isinstance(stage, kind)), None)

    @classmethod
    def workspace_bytes(cls, gpu: Gpu, layer: LayerSpec, limits: Limits, *settings: Any) -> int:
        """A bound on the temporary memory of any call within the limits, work lists aside."""
        return max(
            stage.workspace_bytes
            for batch in _largest_batches(layer, limits)
            for stage in cls.list_stages(Step(gpu, batch, layer, limits.tokens), *settings)
            if stage
        )


def _natural_lse(lse: torch.Tensor) -> torch.Tensor:
    """Convert the kernels' log-sum-exp from base 2, in place. A row that saw no key gets -inf."""
    return lse.masked_fill_(lse <= MIN_LOGIT.value, -torch.inf).div_(LOG2_E.value)


def _largest_batches(layer: LayerSpec, limits: Limits) -> Iterator[BatchMetadata]:
    """Batches with no data, one of which needs as much workspace as any that an engine makes."""

    def batch(requests: int, longest: int, **options: Any) -> BatchMetadata:
        pages = -(-limits.max_len // layer.page_size)
        shapes = (requests, pages), (requests + 1,), (requests,)
        table, starts, lengths = (torch.empty(shape, device="meta") for shape in shapes)
        return BatchMetadata(table, starts, lengths, longest, **options)

    yield batch(1, limits.tokens, batch_invariant=True)
    for max_decode_len in (1, 2, 4, 8, 16, 32, 64):  # each has tiles and jobs of other sizes
        requests = limits.decode_tokens // (max_decode_len // 2 + 1) + 1
        for longest in max_decode_len, limits.tokens:
            yield batch(requests, longest, max_decode_len=max_decode_len)
