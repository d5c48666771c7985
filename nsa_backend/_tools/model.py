"""The shape of a model's attention on one GPU, from its transformers config."""

import argparse
import sys
from types import SimpleNamespace
from typing import Any

import torch

from .._cache import HEAD_DIMS
from .._config import AnyConfig, require_count
from .._settings import NSA_DEFAULTS, ServerConfig, is_nsa
from .cases import Case


def read_text_config(name: str, trust_remote_code: bool) -> Any:
    """The config of the model's language part, as a server reads it."""
    from transformers import AutoConfig, PreTrainedConfig

    try:
        saved = PreTrainedConfig.get_config_dict(name)[0]
        if is_nsa(config := SimpleNamespace(**NSA_DEFAULTS | saved)):  # unknown to transformers
            config.num_attention_heads = config.num_heads
            config.num_key_value_heads, config.dtype = config.num_kv_heads, _saved_dtype(saved)
            return config
        return AutoConfig.from_pretrained(
            name, trust_remote_code=trust_remote_code
        ).get_text_config()
    except Exception as error:  # transformers and its hub client share no base class
        raise ValueError(f"cannot read the config of {name}: {error}") from None


def _saved_dtype(saved: dict[str, Any]) -> torch.dtype:
    return getattr(torch, saved.get("dtype") or saved.get("torch_dtype") or "bfloat16")


def _trained_rule(config: Any) -> AnyConfig | None:
    try:
        return ServerConfig().for_checkpoint(config).selection
    except ValueError as error:
        if is_nsa(config):
            raise
        print(f"Tuning for dense attention only: {error}", file=sys.stderr)
        return None


def attention_case(options: argparse.Namespace) -> Case:
    """A case with no requests yet. Heads are divided among GPUs as vLLM divides them."""
    config = read_text_config(options.model, options.trust_remote_code)
    heads, ranks = getattr(config, "num_attention_heads", None), options.tensor_parallel_size
    if not isinstance(heads, int) or getattr(config, "kv_lora_rank", None):
        raise ValueError(f"{options.model} has no GQA attention, so nsa_rocm cannot serve it")
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    require_count("--tensor-parallel-size", ranks, 1)
    if heads % ranks or max(kv_heads, ranks) % min(kv_heads, ranks):
        raise ValueError(f"{heads}/{kv_heads} heads do not divide among {ranks} GPUs")
    dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    v_dim = getattr(config, "v_head_dim", None) or dim
    if dim not in HEAD_DIMS or v_dim not in HEAD_DIMS:
        raise ValueError(f"heads of {dim} and {v_dim} are not both from 32 to 512")
    dtype = config.dtype if options.dtype == "auto" else getattr(torch, options.dtype)
    return Case(
        *(options.model, (), heads // ranks, max(1, kv_heads // ranks), dim),
        sparse=_trained_rule(config),
        v_head_dim=v_dim,
        dtype=dtype if dtype == torch.float16 else torch.bfloat16,
        fp8=options.kv_cache_dtype == "fp8",
        far=True,
    )
