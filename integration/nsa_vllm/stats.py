"""Lets a client ask a server how many queries selected."""

from typing import Any


class WorkerStats:
    """For `--worker-extension-cls nsa_vllm.stats.WorkerStats`. Call it with `collective_rpc`."""

    vllm_config: Any

    def nsa_rocm_stats(self) -> dict[str, int]:
        """The worker's sparse layers, and the queries that have selected in them since start-up."""
        modules = self.vllm_config.compilation_config.static_forward_context.values()
        layers = [getattr(getattr(module, "impl", None), "layer", None) for module in modules]
        counters = [getattr(layer, "sparse_count", None) for layer in layers]
        counts = [int(counter) for counter in counters if counter is not None]
        return {"sparse_layers": len(counts), "sparse_queries": min(counts, default=0)}
