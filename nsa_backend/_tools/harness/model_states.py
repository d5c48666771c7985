"""The state that a hybrid keeps for a request. vLLM lengthens its pages until one holds that."""

from typing import Any

import torch

_DTYPE = torch.bfloat16  # the model's, as far as its size goes


def state_bytes(config: Any, ranks: int, drafts: int) -> int | None:
    """One layer's state on one GPU, or None for layers other than Qwen's and Nemotron-H's.

    It has the last inputs of a convolution, with room for the drafts, and a matrix for each head.
    """
    if config.model_type.startswith(("qwen3_5", "qwen3_next")):
        values = config.linear_num_value_heads * config.linear_value_head_dim
        keys = config.linear_num_key_heads * config.linear_key_head_dim
        width, matrices = config.linear_conv_kernel_dim, values * config.linear_key_head_dim
        stated = None if "next" in config.model_type else getattr(config, "mamba_ssm_dtype", None)
    elif config.model_type == "nemotron_h":
        values = config.mamba_num_heads * config.mamba_head_dim
        keys = max(config.n_groups, ranks) * config.ssm_state_size  # each GPU needs a group
        width, matrices = config.conv_kernel, values * config.ssm_state_size
        stated = config.mamba_ssm_cache_dtype
    else:
        return None
    dtype = _DTYPE if stated in (None, "auto") else getattr(torch, stated, None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"the config gives its states the dtype {stated!r}, which is unknown")
    inputs = (2 * keys + values) * (width - 1 + drafts)
    return (inputs * _DTYPE.itemsize + matrices * dtype.itemsize) // ranks
