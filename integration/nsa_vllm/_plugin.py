"""Entry points. vLLM loads them in every process, chosen or not, so they import little."""

import logging
import os
import sys
from importlib.metadata import entry_points, version
from typing import Any

from . import _arguments, _engine_core, _metrics
from ._lossless import hooks
from ._names import BACKEND_NAME, SUPPORTED


def load() -> None:
    """vLLM dies of a plugin's exception, whichever backend was chosen, so this raises none."""
    try:
        register()
        _arguments.install()
        hooks.install()
    except Exception as error:
        logging.getLogger("vllm.nsa_rocm").warning(
            "nsa_rocm could not register with vLLM %s (%r). Other backends are not affected. "
            "To use this one, install vLLM %s.",
            version("vllm"),
            error,
            " or ".join(SUPPORTED),
        )


def register() -> Any:
    """Add the backend and the NSA models to vLLM, once, and return the backend's enum member."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if BACKEND_NAME not in AttentionBackendEnum.__members__:
        register_backend(BACKEND_NAME, "nsa_vllm._checked.NSARocmBackend")
        # A spawned engine unpickles its config, this member included, before it loads plugins.
        AttentionBackendEnum[BACKEND_NAME].__reduce_ex__ = lambda protocol: (register, ())
        _register_models()
    # Here and not in `load`, which a spawned script may have run before it became an engine.
    if "vllm.v1.engine.core" in sys.modules:
        _engine_core.join()
    if "vllm.v1.worker.worker_base" in sys.modules:
        _metrics.join_workers()
    return AttentionBackendEnum[BACKEND_NAME]


def _register_models() -> None:
    from vllm import ModelRegistry
    from vllm.transformers_utils.config import _CONFIG_REGISTRY

    from ._model.config import LlamaNSAModelConfig, NSAModelConfig

    models = {"NSAForCausalLM": NSAModelConfig, "LlamaNSAForCausalLM": LlamaNSAModelConfig}
    for architecture, config in models.items():
        if config.model_type in _CONFIG_REGISTRY or architecture in ModelRegistry.models:
            continue  # another plugin serves these checkpoints, and ours would refuse its backend
        # vLLM hands this class to transformers only as it loads such a checkpoint. So ours wins
        # then, and until then flash-linear-attention's own, if the process has it, is left alone.
        _CONFIG_REGISTRY[config.model_type] = config
        ModelRegistry.register_model(architecture, f"nsa_vllm._model.causal_lm:{architecture}")


def host_platform() -> str | None:
    """Offer the CPU as a platform, but only where vLLM would otherwise have none."""
    import torch
    from vllm.platforms import builtin_platform_plugins

    if len(entry_points(group="vllm.platform_plugins")) > 1:
        return None
    if any(_detects(probe) for probe in builtin_platform_plugins.values()):
        return None
    if torch.cuda.device_count():  # one that vLLM missed, as it does when amdsmi is absent
        return None
    # vLLM's bookkeeping kernels need Triton's interpreter, and vLLM only keeps Triton on without
    # a driver if no device is visible.
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="", TORCH_COMPILE_DISABLE="1")
    return "nsa_vllm._host.platform.HostPlatform"


def _detects(probe: Any) -> bool:
    try:
        return probe() is not None
    except Exception:  # vLLM takes a probe that fails to mean that its device is absent
        return False
