"""Summarise the pages whose keys arrive from host memory, or from a prefill server.

Summaries lie beside the pool and do not travel. They are made again for each physical page as it
is filled, since the radix cache can later hand that page to any request.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from nsa_backend import PagedKVCache
from nsa_backend._serving import Layer


class Arrivals:
    """The hooks on SGLang's two ways of filling pages without running the model."""

    def watch(self, router: Any, first_layer: int, caches: Mapping[int, PagedKVCache]) -> None:
        """`caches` are the served model's, by the ids of their layers."""
        self._router, self._first_layer, self._caches = router, first_layer, caches

    def load_from_host(
        self,
        submit: Callable[..., Any],
        engine: Any,
        transfers: Sequence[Any],
        on_layer_done: Callable[[int], None] | None = None,
        **options: Any,
    ) -> Any:
        """Summarise each layer on the copy's own stream, before the layer is reported done."""

        def summarise(nth_layer: int) -> None:
            cache = self._caches.get(layer_id := self._first_layer + nth_layer)
            if cache is not None and cache.summaries is not None:
                for transfer in transfers:
                    if transfer.device_pool is self._router.layer(layer_id).view:
                        slots = engine._resolve_device_indices(transfer)
                        Layer.summarise(cache, slots.to(cache.device, torch.int64))
            if on_layer_done is not None:
                on_layer_done(nth_layer)

        return submit(engine, transfers, on_layer_done=summarise, **options)

    def start_decoding(self, prepare: Callable[..., None], batch: Any) -> None:
        """Summarise the requests that a decode server has received, or restored from a backup."""
        prepare(batch)
        table = batch.req_to_token_pool.req_to_token
        rows = zip(batch.req_pool_indices_cpu.tolist(), batch.seq_lens_cpu.tolist(), strict=True)
        slots = torch.cat([table[row, :length] for row, length in rows]).long()
        for cache in self._caches.values():
            Layer.summarise(cache, slots)


ARRIVALS = Arrivals()
