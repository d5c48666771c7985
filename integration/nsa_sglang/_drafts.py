"""The backends of a draft model, as EAGLE's, which takes several decode steps in one graph."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend

from ._backend import NSARocmBackend
from ._names import BACKEND_NAME


class _DraftStep(NSARocmBackend):
    def forward_decode(
        self,
        q: torch.Tensor,
        k: Any,
        v: Any,
        layer: Any,
        forward_batch: Any,
        *rest: Any,
        **more: Any,
    ) -> torch.Tensor:
        if self.forward_metadata is None:  # only now does the batch have this step's slots
            self.init_forward_metadata_in_graph(forward_batch)
        return self.forward_extend(q, k, v, layer, forward_batch, *rest, **more)


class DraftSteps(AttentionBackend):
    """Holds a backend for each draft step. Each is given the batch as it is before the first."""

    requires_eager_metadata = True

    def __init__(self, runner: Any, steps: int) -> None:
        self.runner_ids = runner.runner_ids
        self.attn_backends = [_DraftStep(runner, drafted=step) for step in range(1, steps)]

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        for step in self.attn_backends:
            step.init_cuda_graph_state(max_bs, max_num_tokens)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        for step in self.attn_backends:
            step.init_forward_metadata_out_graph(forward_batch, in_capture)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        for step in self.attn_backends:
            step.forward_metadata = None


def offer_ours(
    create: Callable[..., Any],
    factory: Any,
    name: str,
    backends: dict[str, Any],
    *rest: Any,
    stamps_children: bool = False,
) -> Any:
    """Add this backend to the fixed table in which SGLang looks up a draft model's."""

    def ours() -> tuple[str, AttentionBackend]:
        runner, steps = factory.draft_model_runner, factory.speculative_num_steps
        backend = DraftSteps(runner, steps) if stamps_children else NSARocmBackend(runner)
        return BACKEND_NAME, backend

    backends = backends | {BACKEND_NAME: ours}
    return create(factory, name, backends, *rest, stamps_children=stamps_children)
