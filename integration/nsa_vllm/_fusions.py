"""Keep vLLM's fusions of attention with its neighbours away from this backend's layers.

vLLM asks each layer whether it can fuse, but a pattern then matches every layer of that shape. So
beside another backend's layers, or a draft's, a pass would hand ours an operation that they lack.
"""

from typing import Any

from vllm.logger import init_logger

logger = init_logger("vllm.nsa_rocm")

_PASSES = "fuse_rope_kvcache", "fuse_qk_norm_rope_kvcache", "fuse_attn_quant"
LATENT_PASSES = "fuse_rope_kvcache_cat_mla", "fuse_attn_quant"


def turn_off_fusions(pass_config: Any, names: tuple[str, ...] = _PASSES) -> None:
    """Change vLLM's `PassConfig` in place. vLLM reads it only after it has built every layer."""
    for name in names:
        if getattr(pass_config, name):
            setattr(pass_config, name, False)
            logger.warning("nsa_rocm turns off vLLM's %s, since its layers cannot be fused.", name)
