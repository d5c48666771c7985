"""The stages of multi-head latent attention: absorbed, expanded, and over DSA's top-k."""

import torch

from nsa_kernels.common.kernel_config import KernelConfig
from nsa_kernels.common.work_list import UNBOUNDED
from nsa_kernels.configs.shipped import rows_holding
from nsa_kernels.scheduling.routing import LONG_RUNS
from nsa_kernels.scheduling.tokens import Requests
from nsa_kernels.selection.token_slots import list_slots

from ..attention import AttentionStage, packed_attention
from ..stage import Buffer, Call, Step
from .cascade import Cascade
from .decode import Decode


class LatentDecode(Decode):
    """Launches `mla` and `merge`, for runs of any length."""

    VARIANT = "mla"

    @staticmethod
    def is_needed(step: Step) -> bool:
        return True

    def runs_and_config(self, step: Step) -> tuple[int, KernelConfig]:
        """A step of decodes takes the lowest tile that holds one, and any other the tallest."""
        usual = step.batch.max_decode_len * step.layer.group
        needed = usual if step.batch.max_query_len <= step.batch.max_decode_len else UNBOUNDED
        rows = rows_holding(step.gpu, self.VARIANT, step.shape, needed)
        return UNBOUNDED, step.config(self.VARIANT, rows)


class LatentCascade(LatentDecode, Cascade):
    """The same, with `prefix` and `mla_shared` for the prefixes that requests share."""

    SHARED = "mla_shared"

    @staticmethod
    def is_needed(step: Step) -> bool:
        return step.requests > 1


class ExpandedPrefill(AttentionStage):
    """Launches `mla_prefill` and `merge`."""

    def __init__(self, step: Step) -> None:
        self.attention = packed_attention(step, "mla_prefill", LONG_RUNS)


class ListedTokens(LatentDecode):
    """Launches `token_slots`, `dsa` and `merge`. In its step, each query is a request."""

    VARIANT = "dsa"

    def __init__(self, step: Step, topk: int, requests: Requests | None) -> None:
        super().__init__(step)
        self._step, self._requests = step, requests  # the real ones
        self._slots = Buffer((step.tokens, topk), torch.int32)

    @property
    def workspace_bytes(self) -> int:
        return self._slots.nbytes + self.attention.workspace_bytes

    def run(self, call: Call) -> None:
        assert self._requests is not None
        slots, config = self._slots.new(call), self._step.config("token_slots")
        indices = call.inputs["token_indices"]
        context = list_slots(slots, indices, call.context, self._requests, call.counters, config)
        self.attention.run(call._replace(context=context))
