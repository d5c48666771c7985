"""Lets a client ask a server how many queries selected."""

from typing import Any

from nsa_backend._serving import Layer, selection_stats


def _layers_of(vllm_config: Any) -> list[Layer]:
    modules = vllm_config.compilation_config.static_forward_context.values()
    layers = [getattr(getattr(module, "impl", None), "layer", None) for module in modules]
    return [layer for layer in layers if isinstance(layer, Layer)]


class WorkerStats:
    """For `--worker-extension-cls nsa_vllm.stats.WorkerStats`. Call it with `collective_rpc`."""

    vllm_config: Any

    def nsa_rocm_stats(self) -> dict[str, int]:
        """The worker's sparse layers, and the queries that have selected in them since start-up."""
        return selection_stats(_layers_of(self.vllm_config))
