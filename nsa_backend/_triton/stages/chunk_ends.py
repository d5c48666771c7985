"""Exact attention for the last queries of each chunk whose other queries draw."""

import triton

from nsa_kernels.scheduling.routing import CHUNK_ENDS
from nsa_kernels.scheduling.schedule import ScheduleRequest
from nsa_kernels.variants import PROMPT_END_LEN

from ..attention import Attention, AttentionStage, split_params
from ..stage import Step


class ChunkEnds(AttentionStage):
    """Launches `prefill` and `merge`."""

    def __init__(self, step: Step) -> None:
        config = step.config("prefill")
        chunks = min(step.requests, step.tokens // PROMPT_END_LEN + 1)
        jobs = chunks * triton.cdiv(PROMPT_END_LEN * step.layer.group, config.rows)
        params = split_params(step, CHUNK_ENDS, config, fills_waves=True)
        request = ScheduleRequest(params, jobs, step.items_to_fill(config))
        self.attention = Attention(step, config, request)
