"""Exact attention for long runs of queries."""

from nsa_kernels.common.work_list import UNBOUNDED
from nsa_kernels.scheduling.routing import LONG_RUNS

from ..attention import AttentionStage, packed_attention
from ..stage import Step
from .decode import longest_decode


class Prefill(AttentionStage):
    """Launches `prefill` and `merge`. In batch-invariant mode, `invariant` takes every run."""

    @staticmethod
    def is_needed(step: Step) -> bool:
        return longest_decode(step) < UNBOUNDED

    def __init__(self, step: Step) -> None:
        variant = "invariant" if step.batch.batch_invariant else "prefill"
        self.attention = packed_attention(step, variant, LONG_RUNS)
