"""The lossless mode beside a draft head: the head's layers select, and the model's are exact.

vLLM drafts and verifies as it always does. The head's first pass runs on the model's own batch,
whose flags tell prompts from generated tokens. Its later passes have builders of their own, which
flag every request as generating, so their CUDA graphs can replay with the flags of their capture.
For that reason `ExactRows`, which would change those flags, does not follow such a server's runner.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from vllm.logger import init_logger
from vllm.v1.core.kv_cache_planning import can_share_block_table

from nsa_backend._serving import describe_summaries, lossless_refusal
from nsa_vllm._impl import NSARocmImpl
from nsa_vllm._settings import settings_of

logger = init_logger("vllm.nsa_rocm")


def _our_layers(vllm_config: Any) -> Mapping[str, Any]:
    modules = vllm_config.compilation_config.static_forward_context
    return {
        name: module
        for name, module in modules.items()
        if isinstance(getattr(module, "impl", None), NSARocmImpl)
    }


def load_head(load: Callable[..., None], speculator: Any, *rest: Any, **more: Any) -> None:
    """Name the layers that select, or stop. A head's config does not say which have a window."""
    load(speculator, *rest, **more)
    if not (settings := settings_of(speculator.vllm_config)).head:
        return
    layers = _our_layers(speculator.vllm_config)
    names = [name for name, layer in layers.items() if layer.impl.method_for(layer).selects]
    if not names:
        raise lossless_refusal(
            f"this {settings.head} head, each of whose attention layers has a window, is among "
            "the exact_layers or runs on another backend"
        )
    logger.info_once("nsa_rocm selects in the draft head alone: %s.", ", ".join(names))


def drop_unused_summaries(get_configs: Callable[..., Any], runner: Any) -> Any:
    """Take the room for summaries out of the pages that the head does not read, if that saves any.

    Layers may differ in the size of a page only if they share a block table. Otherwise vLLM would
    pad the smaller pages. Connectors are known to carry only pages of one size.
    """
    configs, vllm_config = get_configs(runner), runner.vllm_config
    if not settings_of(vllm_config).head:
        return configs
    layers = {name: layer for name, layer in _our_layers(vllm_config).items() if name in configs}
    plain = {name: replace(configs[name].spec, state_content_bytes=None) for name in layers}
    if vllm_config.kv_transfer_config is None and can_share_block_table(configs):
        for name, layer in layers.items():
            if layer.impl.cache_method(layer).summary is None:
                configs[name] = replace(configs[name], spec=plain[name])
    if layers:
        total = sum(configs[name].spec.real_page_size_bytes for name in layers)
        keys_and_values = sum(spec.real_page_size_bytes for spec in plain.values())
        logger.info_once("%s", describe_summaries(1 - keys_and_values / total))
    return configs
