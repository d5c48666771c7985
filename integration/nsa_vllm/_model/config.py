"""The `config.json` of an NSA checkpoint, in flash-linear-attention's form or in Llama's."""

from typing import Any, ClassVar

from transformers import LlamaConfig, PreTrainedConfig

from nsa_backend._serving import NSA_DEFAULTS


def _require(architecture: str, *options: tuple[str, object, object]) -> None:
    """Each option is a name, the checkpoint's value, and the one value that is implemented."""
    for name, value, implemented in options:
        if value != implemented:
            raise ValueError(
                f"nsa_rocm's {architecture} implements {name}={implemented!r}, not {value!r}"
            )


class NSAModelConfig(PreTrainedConfig):
    model_type = "nsa"
    attribute_map: ClassVar[dict[str, str]] = {
        "num_attention_heads": "num_heads",
        "num_key_value_heads": "num_kv_heads",
    }

    def __init__(self, **given: Any) -> None:
        values = NSA_DEFAULTS | given
        if values["num_kv_heads"] is None:
            values["num_kv_heads"] = values["num_heads"]
        if values["intermediate_size"] is None:
            width = int(values["hidden_size"] * (values["hidden_ratio"] or 4) * 2 / 3)
            values["intermediate_size"] = -(-width // 256) * 256
        for name in NSA_DEFAULTS:
            setattr(self, name, values.pop(name))
        super().__init__(**values)

    def check_implemented(self) -> None:
        """Not part of `__init__`, since `--hf-overrides` come after it."""
        rope = getattr(self, "rope_parameters", None) or {}
        _require(
            "NSAForCausalLM",
            ("hidden_act", self.hidden_act, "swish"),
            ("attnres_block_size", self.attnres_block_size, None),
            ("rope_type", rope.get("rope_type", "default"), "default"),
            ("partial_rotary_factor", rope.get("partial_rotary_factor", 1), 1),
        )
        if self.rope_theta is None:
            raise ValueError("nsa_rocm's NSAForCausalLM needs a rope_theta")

    def rope(self) -> dict[str, Any]:
        return {"rope_theta": self.rope_theta}


class LlamaNSAModelConfig(LlamaConfig):
    """Llama's config with NSA's three sizes. It also answers to the names of `NSAModelConfig`."""

    model_type = "llama-nsa"
    attribute_map: ClassVar[dict[str, str]] = {
        "num_heads": "num_attention_heads",
        "num_kv_heads": "num_key_value_heads",
        "norm_eps": "rms_norm_eps",
        "qkv_bias": "attention_bias",
    }
    block_size, block_counts, window_size = 64, 16, 512  # the defaults of the authors' class

    def check_implemented(self) -> None:
        _require(
            "LlamaNSAForCausalLM",
            ("hidden_act", self.hidden_act, "silu"),
            ("attention_bias", self.attention_bias, False),
            ("mlp_bias", self.mlp_bias, False),
        )
        if not self.window_size or hasattr(self, "inference_mode"):
            raise ValueError(
                "this LlamaNSAForCausalLM has no window branch, or has an inference_mode. Such "
                "checkpoints, as SSA and FullAttn, have NSA's weights but attend otherwise, and "
                "only their remote code says how: nsa_rocm cannot serve them"
            )

    def rope(self) -> dict[str, Any]:
        return self.rope_parameters
