"""Carry a request's wish for exact attention through SGLang's scheduler."""

from typing import Any

from nsa_backend._serving import ServerConfig, is_spared

_EXACT, _SPARSE = "|exact", "|sparse"  # which end a key of the radix cache


class SparedRows:
    """Says which rows of the latest batch asked for exact attention."""

    def __init__(self) -> None:
        self.config = ServerConfig()
        self.latest: list[bool] = []

    def admit(self, _: None, request: Any, *rest: Any, **options: Any) -> None:
        """Runs after `Req.__init__`. Exact requests get a radix cache that no client can name."""
        try:
            spared = is_spared(request.sampling_params.custom_params, self.config)
        except ValueError as error:
            request.set_finish_with_abort(str(error))
            spared = False
        request.nsa_rocm_spared = spared
        if spared or (request.extra_key and self.config.approximates):
            request.extra_key = (request.extra_key or "") + (_EXACT if spared else _SPARSE)

    def note(self, batch: Any, _: type, scheduled: Any, *rest: Any, **options: Any) -> None:
        """Runs after `ForwardBatch.init_new`. A graph's replay gets too little of that batch."""
        self.latest = [request.nsa_rocm_spared for request in scheduled.reqs]
