"""What the Triton plans share: looking configs up, and launching attention with split-KV."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import torch

from nsa_backend._core.batch import BatchMetadata
from nsa_backend._core.layer_spec import LayerSpec
from nsa_kernels.attention.attend import attend
from nsa_kernels.attention.mask import Mask
from nsa_kernels.attention.merge import Partials, merge
from nsa_kernels.attention.output import Output
from nsa_kernels.common.addressing import Context
from nsa_kernels.common.block_indices import EVERY_BLOCK, BlockIndices
from nsa_kernels.common.gpus import Gpu, gpu_of
from nsa_kernels.common.kernel_config import ConfigKey, KernelConfig
from nsa_kernels.common.launch import constant
from nsa_kernels.common.score_mod import LOG2_E, ScoreMod
from nsa_kernels.common.shipped import shape_of
from nsa_kernels.common.softmax import MIN_LOGIT
from nsa_kernels.common.work_list import LARGEST_TARGET, WorkList

from .tuning import config_for

_FEW_SPLITS = 16  # of a job. With more, rounding down loses little
_MOST_DOUBLED_ROWS = 32  # taller tiles would need too much room for their partial results


class Launch(NamedTuple):
    """One planned kernel launch."""

    config: KernelConfig
    work: WorkList
    target: int = 0  # the work items that were aimed for, or 0 for `target_work_items`


def target_work_items(gpu: Gpu, config: KernelConfig, kv_heads: int) -> int:
    """How many work items fill the GPU. The scheduler makes KV splits until it has that many."""
    return min(max(1, gpu.units * config.per_unit // kv_heads), LARGEST_TARGET)


def decode_work_items(gpu: Gpu, config: KernelConfig, kv_heads: int, jobs: int) -> int:
    """How many work items exact decode aims for: twice the usual, unless it has very few jobs.

    A job's KV splits are rounded down. So with the usual target, a batch of just over half that
    many equal requests would not be split at all, and would leave half of the GPU idle.
    """
    target = target_work_items(gpu, config, kv_heads)
    if jobs * _FEW_SPLITS <= target or config.rows > _MOST_DOUBLED_ROWS:
        return target
    return min(2 * target, LARGEST_TARGET)


def packed_jobs(tokens: int, requests: int, group: int, rows: int) -> int:
    """A bound on the jobs of a step whose query rows are packed into tiles of `rows`."""
    return tokens * group // rows + requests + 1


def mask_of(batch: BatchMetadata, window: int | None, spans_in_window: bool = False) -> Mask:
    return Mask(
        window=constant(window or 0),
        causal=constant(batch.causal is True),
        causal_requests=batch.causal if isinstance(batch.causal, torch.Tensor) else None,
        spans=batch.spans,
        spans_in_window=constant(spans_in_window),
    )


def natural_lse(lse: torch.Tensor) -> torch.Tensor:
    """Convert the kernels' log-sum-exp from base 2, in place. A row that saw no key gets -inf."""
    return lse.masked_fill_(lse <= MIN_LOGIT.value, -torch.inf).div_(LOG2_E.value)


@functools.cache
def _side_stream(device: torch.device, nth: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def fork(
    device: torch.device, wanted: bool = True, nth: int = 0
) -> Iterator[AbstractContextManager]:
    """Yield a context whose kernels run on a second stream, if a CUDA graph is being captured.

    An eager step waits on Python and not on the GPU, so it keeps to one stream. So does an AMD GPU,
    since HIP splits a graph at each fork. A fork within another needs another `nth`.
    """
    in_graph = wanted and device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    if not in_graph or gpu_of(device).is_amd:
        yield nullcontext()
        return
    main, side = torch.cuda.current_stream(device), _side_stream(device, nth)
    side.wait_stream(main)
    yield torch.cuda.stream(side)
    main.wait_stream(side)


class Launcher:
    """Launches kernels on one GPU, for one kind of layer, with a block table if `paged`."""

    def __init__(self, gpu: Gpu, layer: LayerSpec, paged: bool = True) -> None:
        self.gpu, self._kv_heads, self._paged = gpu, layer.kv_heads, paged
        self.shape = shape_of(layer.dims, layer.query_bytes, layer.cache_bytes)

    def config(self, variant: str, rows: int = 0) -> KernelConfig:
        return config_for(self.gpu, ConfigKey(variant, self.shape, rows), self._paged)

    def partial_rows(self, config: KernelConfig, items: int = 0) -> int:
        items = items or target_work_items(self.gpu, config, self._kv_heads)
        return items * self._kv_heads * config.rows

    def new_partials(
        self, config: KernelConfig, q: torch.Tensor, items: int = 0, results: bool = True
    ) -> Partials:
        """Room for that many items' results, or by default for those of the jobs that are split."""
        rows = self.partial_rows(config, items)
        room = q.new_empty((rows, self.shape.value_dim), dtype=torch.float32) if results else None
        return Partials(room, q.new_empty(rows, dtype=torch.float32))

    def partials_size(self, config: KernelConfig, items: int = 0) -> int:
        """The float32 elements that `attend` takes for the results of KV splits."""
        return self.partial_rows(config, items) * (self.shape.value_dim + 2)

    def attend(
        self,
        launch: Launch,
        out: Output,
        q: torch.Tensor,
        context: Context,
        mask: Mask,
        score_mod: ScoreMod,
        indices: BlockIndices = EVERY_BLOCK,
    ) -> None:
        """Run the attention kernel, and then merge the KV splits."""
        config, work, target = launch
        partials = self.new_partials(config, q, target, results=out.rows is not None)
        if out.counters is not None:
            partials = partials._replace(dropped=torch.empty_like(partials.lse))
        attend(out, q, context, mask, score_mod, indices, work, partials, config)
        if len(work.merge_items):
            merge(out, partials, context, work, config.rows, self.config("merge"))
