"""Exact attention for short runs of queries, as in decode and verify steps."""

import triton

from nsa_kernels.common.work_list import LARGEST_TARGET, UNBOUNDED
from nsa_kernels.configs import shipped
from nsa_kernels.scheduling.schedule import SHORT_RUNS, Routing, ScheduleRequest

from ..attention import Attention, AttentionStage, split_params
from ..stage import Step

_FEW_SPLITS = 16  # of a job. With more, rounding down loses little
_MOST_DOUBLED_ROWS = 32  # taller tiles would need too much room for their partial results


def _tile_rows(step: Step) -> int:
    """The lowest tile that holds a generating request's queries, if any does."""
    rows = step.batch.max_decode_len * step.layer.group
    return shipped.rows_holding(step.gpu, "decode", step.shape, rows)


def longest_decode(step: Step) -> int:
    """The most queries of a run that this stage takes."""
    if step.batch.batch_invariant:
        return 0
    return step.short_len(fit=max(1, _tile_rows(step) // step.layer.group))


class Decode(AttentionStage):
    """Launches `decode` and `merge`."""

    @staticmethod
    def is_needed(step: Step) -> bool:
        return longest_decode(step) > 0

    def __init__(self, step: Step) -> None:
        self.short_len, config = longest_decode(step), step.config("decode", _tile_rows(step))
        per_query = triton.cdiv(step.layer.group, config.rows)
        jobs = step.requests * per_query
        if self.short_len == UNBOUNDED:
            jobs = step.packed_jobs(config.rows)
        jobs = min(jobs, step.tokens * per_query)

        # A job's KV splits are rounded down. So with the usual target, a batch of just over half
        # that many equal requests would not be split at all, and would leave half of the GPU idle.
        target = step.items_to_fill(config)
        if jobs * _FEW_SPLITS > target and config.rows <= _MOST_DOUBLED_ROWS:
            target = min(2 * target, LARGEST_TARGET)
        request = ScheduleRequest(split_params(step, SHORT_RUNS, config), jobs, target)
        self.attention = Attention(step, config, request)

    def route(self, routing: Routing) -> Routing:
        return routing._replace(short_len=self.short_len)
