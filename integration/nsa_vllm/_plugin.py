"""Entry points. vLLM loads them in every process, chosen or not, so they import little."""

import logging
import os
import sys
from importlib.metadata import entry_points, version
from typing import Any

from nsa_backend._patching import install

from ._names import BACKEND_NAME, SPECULATIVE_METHOD, VLLM
from ._patches import ENTRIES


def load() -> None:
    """vLLM dies of a plugin's exception, whichever backend was chosen, so this raises none.

    A server that does choose this backend checks its patches again, and stops.
    """
    try:
        register()
    except Exception as error:
        logging.getLogger(VLLM.logger).warning(
            "nsa_rocm could not register with vLLM %s (%r). Other backends are not affected. "
            "%s to use this one.",
            version("vllm"),
            error,
            VLLM.advice,
        )


def register() -> Any:
    """Add the backend and the NSA models to vLLM, once, and return the backend's enum member."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    is_new = BACKEND_NAME not in AttentionBackendEnum.__members__
    if is_new:
        register_backend(BACKEND_NAME, "nsa_vllm._checked.NSARocmBackend")
        # A spawned engine unpickles its config, this member included, before it loads plugins.
        AttentionBackendEnum[BACKEND_NAME].__reduce_ex__ = lambda protocol: (register, ())
    # At every call, since a spawned script may have loaded plugins before it became an engine.
    for patch in ENTRIES.values():
        if patch.target.partition(":")[0] in sys.modules:
            install(patch)
    if is_new:
        _register_speculation()
        _register_models()
    return AttentionBackendEnum[BACKEND_NAME]


def _register_speculation() -> None:
    from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

    register_speculative_method(SPECULATIVE_METHOD, "nsa_vllm._lossless.config.SelfDraftConfig")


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
