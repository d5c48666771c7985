"""Carry a request's need for exact attention through SGLang's scheduler."""

from collections.abc import Callable
from typing import Any

from nsa_backend._serving import EXACT_OPTION, ServerConfig, forces_exact

_EXACT, _SPARSE = "|exact", "|sparse"  # which end a key of the radix cache


def _scores_its_prompt(request: Any) -> bool:
    """Whether it asks for its prompt's logprobs, as /v1/score does, or for hidden states."""
    generates = request.sampling_params.max_new_tokens != 0
    scores = request.return_logprob and (request.logprob_start_len != -1 or not generates)
    return bool(scores or request.return_hidden_states)


def make_scoring_exact(
    handle: Callable[..., Any], scheduler: Any, request: Any, **more: Any
) -> Any:
    """Give the option to a request that needs it, unless it has a bad value to be refused for."""
    options = request.sampling_params.custom_params or {}
    if _scores_its_prompt(request) and options.get(EXACT_OPTION, False) in (True, False):
        request.sampling_params.custom_params = {**options, EXACT_OPTION: True}
    return handle(scheduler, request, **more)


class ExactRows:
    """Says which rows of the latest batch must be exact."""

    def __init__(self) -> None:
        self.config = ServerConfig()
        self.latest: list[bool] = []

    def admit(self, make: Callable[..., None], request: Any, *rest: Any, **options: Any) -> None:
        """Make a `Req`. An exact one gets a key in the radix cache that no client can name."""
        make(request, *rest, **options)
        try:
            force_exact = forces_exact(request.sampling_params.custom_params, self.config)
        except ValueError as error:
            request.set_finish_with_abort(str(error))
            force_exact = False
        request.nsa_rocm_force_exact = force_exact
        if force_exact or (request.extra_key and self.config.approximates):
            request.extra_key = (request.extra_key or "") + (_EXACT if force_exact else _SPARSE)

    def note(self, scheduled: Any) -> None:
        """Keep the flags of the scheduler's batch, since a graph's replay sees no requests."""
        self.latest = [request.nsa_rocm_force_exact for request in scheduled.reqs]


EXACT_ROWS = ExactRows()
