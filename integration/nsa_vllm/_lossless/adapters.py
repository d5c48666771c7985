"""Give each request's drafts its LoRA adapter."""

from typing import Any

import numpy as np
import torch
from vllm.lora.layers import LoRAMapping

_NO_ADAPTER = 0


class Adapters:
    """Maps the rows of a draft's pass to adapters, which the verify step has already loaded.

    That step's own mapping has an entry for each of its tokens, so it fits no pass of drafts, even
    if no request has an adapter. vLLM sets its mapping again before the next step.
    """

    def __init__(self, model: torch.nn.Module, max_requests: int) -> None:
        self._manager: Any = getattr(model, "lora_manager", None)  # only with --enable-lora
        self._ids = np.full(max_requests, _NO_ADAPTER)  # by a request's index in vLLM's tables

    def add_request(self, index: int, lora_request: Any) -> None:
        self._ids[index] = _NO_ADAPTER if lora_request is None else lora_request.lora_int_id

    def apply(self, requests: np.ndarray) -> int:
        """Map one row to each of these requests, and return how many adapters they use."""
        ids = self._ids[requests].tolist()
        self._map(ids)
        return len(set(ids) - {_NO_ADAPTER})

    def turn_off(self, rows: int) -> None:
        self._map([_NO_ADAPTER] * rows)

    def _map(self, ids: list[int]) -> None:
        if self._manager is not None:  # as the runner does, it asks for the kernels of prefill
            self._manager.set_adapter_mapping(LoRAMapping(tuple(ids), tuple(ids), is_prefill=True))
