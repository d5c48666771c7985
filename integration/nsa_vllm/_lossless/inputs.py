"""The arguments of a draft's pass through the model."""

from typing import Any

import torch
from vllm.model_executor.models.interfaces import requires_raw_input_tokens


class DraftInputs:
    """Calls the model as vLLM's runner does, since the compiled model has no guards.

    A model that takes images gets embeddings in the place of tokens, and one with M-RoPE gets a row
    of positions for each axis. Both go into the runner's own buffers, whose strides the model was
    compiled for, and which the runner fills again before each step.
    """

    def __init__(self, model: torch.nn.Module, model_state: Any, max_requests: int) -> None:
        self._model, self._state = model, model_state
        self._rope = getattr(model_state, "rope_state", None)
        self._shifts = torch.zeros(max_requests, dtype=torch.int64, device=model_state.device)

    def start_round(self, requests: torch.Tensor) -> None:
        """Note how far each request's images have shifted the positions of its later text.

        vLLM moves that table at every step, so a CUDA graph cannot read it.
        """
        if self._rope is not None:
            self._shifts[: len(requests)] = self._rope.prefill_delta.gpu[requests]

    def of(
        self, tokens: torch.Tensor, positions: torch.Tensor, idle: torch.Tensor
    ) -> dict[str, Any]:
        """The model's arguments for one token in each row."""
        rows = len(tokens)
        inputs = dict(
            input_ids=tokens, positions=positions, inputs_embeds=None, intermediate_tensors=None
        )
        if self._rope is not None:
            shifted = (positions + self._shifts[:rows]).masked_fill_(idle, 0)
            inputs["positions"] = self._rope.get_positions(rows).copy_(shifted)
        if self._state.supports_mm_inputs:
            inputs["inputs_embeds"] = self._state.dummy_inputs_embeds(rows, tokens)
            if not requires_raw_input_tokens(self._model):
                inputs["input_ids"] = None
        return inputs
