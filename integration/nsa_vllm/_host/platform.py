"""The platform that vLLM gets when it finds no device of its own."""

import os
from typing import Any

import psutil
import torch
from vllm.logger import init_logger
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

from nsa_vllm._plugin import register

logger = init_logger("vllm.nsa_rocm")


class HostPlatform(Platform):
    # Not vLLM's CpuPlatform, which needs compiled CPU ops that the GPU wheels lack.
    _enum = PlatformEnum.OOT
    device_name = "cpu"
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    simple_compile_backend = "eager"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        logger.warning_once(
            "NO GPU FOUND. nsa-rocm is serving on the CPU, at a few tokens a second: this is for "
            "trying it out and for tests. If there is a GPU, check its driver and the vLLM build."
        )
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "nsa_vllm._host.worker.HostWorker"
        vllm_config.parallel_config.disable_custom_all_reduce = True
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
        vllm_config.cache_config.enable_extensible_kv_cache = False
        model, scheduler = vllm_config.model_config, vllm_config.scheduler_config
        if model is not None and model.is_mm_prefix_lm and scheduler.is_multimodal_model:
            # An image's tokens attend to its later ones, so one step must hold all of them.
            scheduler.disable_chunked_mm_input = True

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        backend = selected_backend or register()
        reasons = backend.get_class().validate_configuration(
            device_capability=DeviceCapability(0, 0), **attn_selector_config._asdict()
        )
        if reasons:
            raise ValueError(
                f"{backend.name} cannot serve this configuration: {'; '.join(reasons)}"
            )
        return backend.get_path()

    @classmethod
    def get_punica_wrapper(cls) -> str:
        """LoRA's products, in PyTorch."""
        return "vllm.lora.punica_wrapper.punica_cpu.PunicaWrapperCPU"

    @classmethod
    def import_kernels(cls) -> None:
        """vLLM's compiled ops are for GPUs."""

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "cpu"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return psutil.virtual_memory().total

    @classmethod
    def get_current_memory_usage(cls, device: torch.device | None = None) -> float:
        return psutil.Process().memory_info().rss

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return os.cpu_count() or 1

    @classmethod
    def current_device(cls) -> torch.device:
        return torch.device("cpu")

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """There is only one."""

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        torch.manual_seed(seed)

    @classmethod
    def discover_numa_topology(cls) -> list[list[int]]:
        """NIXL asks every CPU platform, in order to keep cores for itself. It gets none."""
        return []

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True
