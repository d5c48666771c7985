"""Carry a request's need for exact attention from vLLM's frontend to its workers.

The frontend checks the option, the core gives the request a prefix cache apart from the sparse
requests', and `ExactRows` marks it in each of a worker's batches.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from vllm.exceptions import VLLMValidationError

from nsa_backend._serving import EXACT_OPTION, asks_for_exact, forces_exact

from ._names import is_chosen
from ._settings import settings_of


@contextmanager
def _as_bad_request() -> Iterator[None]:
    """Make a `ValueError` the client's 400."""
    try:
        yield
    except ValueError as error:
        raise VLLMValidationError(str(error), parameter=EXACT_OPTION) from None


def _needs_exact(sampling: Any) -> bool:
    """Whether a request asks for it, or scores its prompt. A pooling request has no `sampling`."""
    if sampling is None:
        return False
    scores = sampling.prompt_logprobs is not None or sampling.prompt_logprob_token_ids is not None
    return asks_for_exact(sampling.extra_args) or scores


@_as_bad_request()
def _force_exact(request: Any, config: Any) -> bool:
    """Whether this server must keep the request from an approximation."""
    if not is_chosen(config) or not _needs_exact(sampling := request.sampling_params):
        return False
    settings = settings_of(config)
    return forces_exact(sampling.extra_args, settings) or settings.approximates


def verify_option(verify: Callable[..., None], sampling: Any) -> None:
    verify(sampling)
    with _as_bad_request():
        asks_for_exact(sampling.extra_args)


def check_request(process: Callable[..., Any], processor: Any, *rest: Any, **more: Any) -> Any:
    """Refuse in the frontend what the core would, since only here is a 400 certain."""
    _force_exact(request := process(processor, *rest, **more), processor.vllm_config)
    return request


def keep_option_in_beam_search(
    convert: Callable[..., Any], body: Any, *rest: Any, **more: Any
) -> Any:
    """vLLM drops a request's `vllm_xargs` as it makes the parameters of a beam search."""
    search = convert(body, *rest, **more)
    with _as_bad_request():
        setattr(search, EXACT_OPTION, asks_for_exact(body.vllm_xargs))
    return search


def give_option_to_beams(
    configure: Callable[..., None], search: Any, sampling: Any, config: Any
) -> None:
    configure(search, sampling, config)
    if getattr(search, EXACT_OPTION, False):
        sampling.extra_args = {**(sampling.extra_args or {}), EXACT_OPTION: True}


def salt(preprocess: Callable[..., Any], core: Any, request: Any) -> Any:
    """Give exact requests a prefix cache of their own, which no client's salt can name."""
    force_exact, given = _force_exact(request, core.vllm_config), request.cache_salt or ""
    if force_exact or ("@" in given and is_chosen(core.vllm_config)):
        request.cache_salt = given + ("@exact" if force_exact else "@sparse")
        if getattr(request, "block_hashes", None):  # which a frontend made with the old salt
            request.block_hashes = None
    return preprocess(core, request)


class ExactRows:
    """Follows a worker's model runner, to say which rows of its batch must be exact."""

    def __init__(self) -> None:
        self._force_exact: dict[int, bool] = {}  # by a request's index in the runner's tables
        self._row_indices: Any = ()  # that index, for each row of the latest batch
        self._in_prompt: Any = ()  # whether each of those rows is still in its prompt

    def add_requests(self, add: Callable[..., None], runner: Any, step: Any) -> None:
        add(runner, step)
        for request in step.scheduled_new_reqs:  # which include the resumed ones
            index = runner.req_states.req_id_to_index[request.req_id]
            self._force_exact[index] = _needs_exact(request.sampling_params)

    def prepare_attn(self, prepare: Callable[..., Any], runner: Any, batch: Any) -> Any:
        self._row_indices, self._in_prompt = batch.idx_mapping_np, batch.is_prefilling_np
        return prepare(runner, batch)

    def flags(self, batch: Any) -> np.ndarray:
        """Which rows of a `CommonAttentionMetadata` must be exact. Hybrids give no `req_idx`."""
        indices = (self._row_indices if batch.req_idx is None else batch.req_idx)[: batch.num_reqs]
        flags = np.zeros(batch.num_reqs, dtype=bool)
        flags[: len(indices)] = [self._force_exact.get(index, False) for index in indices]
        return flags

    def in_prompt(self, batch: Any) -> np.ndarray:
        """Which rows are in their prompt, for a batch that gives no `req_idx`, as a hybrid's.

        Its `is_prefilling` leaves out a prompt's last token if that is alone in its chunk, since
        the state-space layers run it as a decode.
        """
        flags = np.zeros(batch.num_reqs, dtype=bool)
        if batch.req_idx is None:
            known = self._in_prompt[: batch.num_reqs]
            flags[: len(known)] = known
        return flags


EXACT_ROWS = ExactRows()
