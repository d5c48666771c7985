"""The `config.json` of an NSA checkpoint."""

from typing import Any, ClassVar

from transformers import PreTrainedConfig

# What flash-linear-attention takes a missing key to mean.
_DEFAULTS: dict[str, Any] = {
    "vocab_size": 32000,
    "hidden_size": 2048,
    "num_hidden_layers": 24,
    "num_heads": 64,
    "num_kv_heads": 4,
    "head_dim": 32,
    "qkv_bias": False,
    "block_size": 64,
    "block_counts": 16,
    "window_size": 512,
    "rope_theta": 10000.0,
    "max_position_embeddings": 2048,
    "hidden_ratio": 4,
    "intermediate_size": None,
    "hidden_act": "swish",
    "norm_eps": 1e-6,
    "attnres_block_size": None,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


class NSAModelConfig(PreTrainedConfig):
    model_type = "nsa"
    attribute_map: ClassVar[dict[str, str]] = {
        "num_attention_heads": "num_heads",
        "num_key_value_heads": "num_kv_heads",
    }

    def __init__(self, **given: Any) -> None:
        values = _DEFAULTS | given
        if values["num_kv_heads"] is None:
            values["num_kv_heads"] = values["num_heads"]
        if values["intermediate_size"] is None:
            width = int(values["hidden_size"] * (values["hidden_ratio"] or 4) * 2 / 3)
            values["intermediate_size"] = -(-width // 256) * 256
        for name in _DEFAULTS:
            setattr(self, name, values.pop(name))
        super().__init__(**values)

    def check_implemented(self) -> None:
        """Not part of `__init__`, since `--hf-overrides` come after it."""
        rope = getattr(self, "rope_parameters", None) or {}
        for name, value, implemented in (
            ("hidden_act", self.hidden_act, "swish"),
            ("attnres_block_size", self.attnres_block_size, None),
            ("rope_type", rope.get("rope_type", "default"), "default"),
            ("partial_rotary_factor", rope.get("partial_rotary_factor", 1), 1),
        ):
            if value != implemented:
                raise ValueError(
                    f"nsa_rocm's NSAForCausalLM implements {name}={implemented!r}, not {value!r}"
                )
        if self.rope_theta is None:
            raise ValueError("nsa_rocm's NSAForCausalLM needs a rope_theta")
