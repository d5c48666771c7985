"""Carry a request's wish for exact attention from vLLM's frontend to its workers."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from vllm.exceptions import VLLMValidationError

from nsa_backend._serving import EXACT_OPTION, asks_for_exact, is_spared

from ._hooks import around
from ._settings import settings_for


@cache
def join_api_process() -> None:
    from vllm.sampling_params import SamplingParams
    from vllm.v1.engine.input_processor import InputProcessor

    around(SamplingParams, "_verify_args", _verify)
    around(InputProcessor, "process_inputs", _check)


def _verify(verify: Callable[..., None], sampling: Any) -> None:
    """This runs before a stream begins, so its client gets a 400 too."""
    verify(sampling)
    try:
        asks_for_exact(sampling.extra_args)
    except ValueError as error:
        raise VLLMValidationError(str(error), parameter=EXACT_OPTION) from None


def _check(process: Callable[..., Any], processor: Any, *arguments: Any, **options: Any) -> Any:
    """Refuse here what the engine would, since a client then gets a 400 for certain."""
    _is_spared(request := process(processor, *arguments, **options), processor.vllm_config)
    return request


def _is_spared(request: Any, config: Any) -> bool:
    try:
        if not asks_for_exact(extra := _extra_args(request)):
            return False
        return is_spared(extra, settings_for(config.model_config, config.additional_config))
    except ValueError as error:
        raise VLLMValidationError(str(error), parameter=EXACT_OPTION) from None


def salt(request: Any, vllm_config: Any) -> None:
    """Give exact requests a prefix cache of their own, which no client's salt can name."""
    spared, given = _is_spared(request, vllm_config), request.cache_salt or ""
    if spared or "@" in given:
        request.cache_salt = given + ("@exact" if spared else "@sparse")
        if getattr(request, "block_hashes", None):  # which a frontend made with the old salt
            request.block_hashes = None


def _extra_args(request: Any) -> object:
    return request.sampling_params and request.sampling_params.extra_args


class SparedRows:
    """Follows a worker's model runner, to say which rows of its batch asked for exact attention."""

    def __init__(self) -> None:
        from vllm.v1.worker.gpu.model_runner import GPUModelRunner

        self._spared: dict[int, bool] = {}  # by a request's index in the runner's tables
        self._latest: Any = ()  # that index, for each row of the latest batch
        around(GPUModelRunner, "add_requests", self._add_requests)
        around(GPUModelRunner, "prepare_attn", self._prepare_attn)

    def _add_requests(self, add: Callable[..., None], runner: Any, step: Any) -> None:
        add(runner, step)
        for request in step.scheduled_new_reqs:  # which include the resumed ones
            index = runner.req_states.req_id_to_index[request.req_id]
            self._spared[index] = asks_for_exact(_extra_args(request))

    def _prepare_attn(self, prepare: Callable[..., Any], runner: Any, batch: Any) -> Any:
        self._latest = batch.idx_mapping_np
        return prepare(runner, batch)

    def flags(self, batch: Any) -> np.ndarray:
        """For vLLM's `CommonAttentionMetadata`, whose `req_idx` a hybrid model leaves out."""
        indices = (self._latest if batch.req_idx is None else batch.req_idx)[: batch.num_reqs]
        flags = np.zeros(batch.num_reqs, dtype=bool)
        flags[: len(indices)] = [self._spared.get(index, False) for index in indices]
        return flags


spared_rows = cache(SparedRows)
