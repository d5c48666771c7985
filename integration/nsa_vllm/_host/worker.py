"""vLLM's GPU worker, with what needs a device replaced."""

import vllm.v1.worker.cpu.shm  # noqa: F401  # isort: skip  # stands in for streams; must be first

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import psutil
import torch
import triton
from torch.nn.modules.module import register_module_module_registration_hook
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from nsa_vllm._host.refusals import check_layer
from nsa_vllm._names import VLLM
from nsa_vllm._patches import FOR_LAYERS_ON_THE_CPU, FOR_THE_CPU

_CACHE_BYTES = 2 << 30


def _require_interpreter() -> None:
    """Triton decides whether to interpret its own library once, as it is imported."""
    if isinstance(triton.language.sum, triton.JITFunction):
        raise RuntimeError(
            "with no GPU, vLLM's kernels need Triton's interpreter, and this program imported "
            "Triton before vLLM could turn that on, as importing a model from transformers does: "
            "set TRITON_INTERPRET=1 in the program's environment"
        )


class HostWorker(Worker):
    def init_device(self) -> None:
        _require_interpreter()
        VLLM.install_patches(FOR_THE_CPU)
        self.device = torch.device("cpu")
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        set_random_seed(self.model_config.seed)
        self._init_workspace_and_model_runner()

    def load_model(self, **options: Any) -> None:
        """Check each layer as it is built, since a config can list experts that no layer has."""

        def check(parent: torch.nn.Module, name: str, module: torch.nn.Module | None) -> None:
            check_layer(module, self.model_config.dtype)
            VLLM.install_patches(FOR_LAYERS_ON_THE_CPU.get(type(module).__name__, ()))

        with register_module_module_registration_hook(check):
            super().load_model(**options)

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager:
        return nullcontext()

    def determine_available_memory(self) -> int:
        """`--kv-cache-memory-bytes`, or 2 GiB if a quarter of the free memory allows it."""
        spare = psutil.virtual_memory().available // (4 * self.parallel_config.world_size)
        return self.cache_config.kv_cache_memory_bytes or min(_CACHE_BYTES, spare)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        set_random_seed(self.model_config.seed)
        return CompilationTimes(language_model=0.0, encoder=0.0)
