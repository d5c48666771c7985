"""Checks that the installed vLLM has what the adapter calls. Its API changes with most releases."""

import importlib
import operator
from importlib.metadata import version

TESTED = "0.35"

_NEEDED = {
    "vllm.config": ["get_current_vllm_config_or_none"],
    "vllm.v1.attention.backend": [
        "AttentionBackend.customize_spec",
        "AttentionBackend.forward_includes_kv_cache_update",
        "AttentionBackend.supported_kv_cache_layouts",
        "CommonAttentionMetadata.is_prefilling",
        "max_decode_query_len",
    ],
    "vllm.v1.attention.backends.utils": ["fill_mm_prefix_query_ranges"],
    "vllm.v1.kv_cache_interface": ["AttentionSpec.state_content_bytes", "KVCacheLayout.LBHNC"],
}


def check_vllm() -> None:
    """Raises `RuntimeError`, since vLLM would report an `ImportError` with no detail."""
    for module, names in _NEEDED.items():
        for name in names:
            try:
                operator.attrgetter(name)(importlib.import_module(module))
            except (ImportError, AttributeError):
                raise RuntimeError(
                    f"nsa_rocm needs {module}.{name}, which vLLM {version('vllm')} lacks. Install "
                    f"vLLM {TESTED}, or a release of nsa-rocm that supports this one."
                ) from None
