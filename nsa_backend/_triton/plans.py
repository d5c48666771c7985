"""The stages of each method's plan."""

from nsa_backend._core.layer_spec import MeanScoring
from nsa_kernels.common.block_indices import TopK
from nsa_kernels.common.draw_rule import DrawRule

from .stage import Stage, Step
from .staged_plan import StagedPlan
from .stages.cascade import Cascade
from .stages.chunk_ends import ChunkEnds
from .stages.decode import Decode
from .stages.dequantize import Dequantize
from .stages.given import GivenBlocks
from .stages.prefill import Prefill
from .stages.query_blocks import kinds_of_run
from .stages.sparse_decode import SparseDecode
from .stages.sparse_prefill import SparsePrefill
from .stages.trained import Trained


class ExactPlan(StagedPlan):
    @staticmethod
    def list_stages(step: Step) -> list[Stage | None]:
        return [
            Cascade.if_needed(step) or Decode.if_needed(step),
            Prefill.if_needed(step),
            Dequantize.if_needed(step),
        ]


class SketchPlan(StagedPlan):
    """Sparse decode, and with a rule for it sparse prefill too."""

    @staticmethod
    def list_stages(step: Step, decode: DrawRule, prefill: DrawRule | None) -> list[Stage | None]:
        exact = Cascade.if_needed(step, decode) or Decode.if_needed(step)
        short_runs = SparseDecode(step, decode, exact)
        if prefill and SparsePrefill.is_needed(step) and step.may_reach(prefill.selects_from):
            return [short_runs, SparsePrefill(step, prefill), ChunkEnds(step)]
        return [short_runs, Prefill.if_needed(step), Dequantize.if_needed(step)]


class TrainedPlan(StagedPlan):
    """NSA or InfLLM-V2."""

    @staticmethod
    def list_stages(step: Step, scoring: MeanScoring) -> list[Stage | None]:
        return [Trained(step, scoring, short) for short in kinds_of_run(step)]


class GivenPlan(StagedPlan):
    """Attention over blocks that the caller chose."""

    @staticmethod
    def list_stages(step: Step, rule: TopK) -> list[Stage | None]:
        return [GivenBlocks(step, rule, short) for short in kinds_of_run(step)]
