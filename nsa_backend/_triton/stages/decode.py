"""Exact attention for short runs of queries, as in decode and verify steps and short turns."""

import triton

from nsa_backend._core.layer_spec import LayerSpec
from nsa_kernels.common.gpus import Gpu
from nsa_kernels.common.kernel_config import KernelConfig
from nsa_kernels.common.work_list import UNBOUNDED
from nsa_kernels.configs.shipped import row_choices, rows_holding, shape_of
from nsa_kernels.scheduling.routing import SHORT_RUNS, Routing
from nsa_kernels.scheduling.schedule import ScheduleRequest
from nsa_kernels.variants import StepShape

from ..attention import Attention, AttentionStage, split_params
from ..stage import Step

_LONGEST_TURN, _TURN_TILES = 64, 3  # the most queries of a turn, and the most tiles
_FULL_ROWS = 64  # a tile of fewer rows is too slow at products for a run to take several


def _tallest(gpu: Gpu, layer: LayerSpec) -> int:
    shape = shape_of(layer.dims, layer.query_bytes, layer.cache_bytes)
    return row_choices(gpu, "decode", shape)[-1]


def turn_steps(gpu: Gpu, layer: LayerSpec) -> list[StepShape]:
    """The steps that warm up the tallest tile, beside `WARM_UP_STEPS`."""
    queries = max(1, _tallest(gpu, layer) // layer.group)
    return [StepShape(1, queries), StepShape(2, queries)]


def _tile(step: Step) -> tuple[int, int]:
    """The rows of a tile, and the most queries of a run that takes such tiles.

    It is the lowest tile that holds a generating request's queries, if any does. But a *turn* of a
    few more queries would leave much of prefill's tile empty. So if a step has no longer run than
    that, all its runs take the tallest tile here.
    """
    group, tallest = step.layer.group, _tallest(step.gpu, step.layer)
    rows = rows_holding(step.gpu, "decode", step.shape, step.batch.max_decode_len * group)
    turn = min(tallest * (_TURN_TILES if tallest == _FULL_ROWS else 1) // group, _LONGEST_TURN)
    if (fit := max(1, rows // group)) < step.batch.max_query_len <= turn:
        return tallest, turn
    return rows, fit


def longest_decode(step: Step) -> int:
    """The most queries of a run that this stage takes."""
    return 0 if step.batch.batch_invariant else step.short_len(fit=_tile(step)[1])


class Decode(AttentionStage):
    """Launches `decode` and `merge`."""

    @staticmethod
    def is_needed(step: Step) -> bool:
        return longest_decode(step) > 0

    def __init__(self, step: Step) -> None:
        self.short_len, config = self.runs_and_config(step)
        per_query = triton.cdiv(step.layer.group, config.rows)
        jobs = step.requests * per_query
        if self.short_len == UNBOUNDED:
            jobs = step.packed_jobs(config.rows)
        jobs = min(jobs, step.tokens * per_query)
        params = split_params(step, SHORT_RUNS, config, fills_waves=step.requests > 1)
        request = ScheduleRequest(params, jobs, step.items_to_fill(config))
        self.attention = Attention(step, config, request)

    def runs_and_config(self, step: Step) -> tuple[int, KernelConfig]:
        """The most queries of a run that the stage takes, and the config that it takes them on."""
        return longest_decode(step), step.config("decode", _tile(step)[0])

    def route(self, routing: Routing) -> Routing:
        return routing._replace(short_len=self.short_len)
