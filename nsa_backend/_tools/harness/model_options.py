"""A model's traits and its attention layers' options, as vLLM reads them from a config."""

from collections.abc import Iterator
from typing import Any

from nsa_backend._serving.model_refusals import ModelTraits

# These model types have the option in their code, and no key for it in their config.
_WITH_SINKS = ("gpt_oss", "openai_privacy_filter")
_WITH_SPANS = ("bagel", "gemma3", "molmo2", "molmo3", "moondream3", "paligemma", "shieldgemma2")
_WITH_ALIBI, _WITH_ALIBI_SQRT = ("bloom",), ("step1",)

_ATTENTION_TYPES = ("attention", "hybrid")  # parts of the names in `layer_types`
_STATE_TYPES = ("linear", "mamba", "conv", "hybrid")  # likewise
_POOLING_ENDS = ("Classification", "MaskedLM", "EmbeddingModel", "RewardModel")


def attention_layers(config: Any) -> Iterator[tuple[int, Any, dict[str, Any]]]:
    """Each attention layer's number, its own config, and its options as fields of `ServedLayer`."""
    text = config.get_text_config()
    windowed = getattr(text, "sliding_window", None) and getattr(text, "use_sliding_window", True)
    kinds = getattr(text, "layer_types", None)
    if not kinds:
        count = getattr(text, "num_hidden_layers", 1)
        kinds = ["sliding_attention" if windowed else "attention"] * count
    for number, kind in enumerate(kinds):
        if "linear" in kind or not any(part in kind for part in _ATTENTION_TYPES):
            continue
        own = text.per_layer_config[number] if getattr(text, "is_heterogeneous", False) else text
        fields = _options(config, own, own.sliding_window if "sliding" in kind else None)
        fields["chunked"] = "chunked" in kind
        encoder = fields | {"cached": False, "causal": False}
        yield number, own, encoder if _is_encoder(own) else fields
        if getattr(config, "is_encoder_decoder", False):
            yield number, own, encoder
            yield number, own, fields | {"causal": False}  # cross attention


def traits_of(config: Any, language_model_only: bool) -> ModelTraits:
    text, layers = config.get_text_config(), [fields for *_, fields in attention_layers(config)]
    kinds = getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None) or ()
    architectures = getattr(config, "architectures", None) or ()
    pools = any(name.endswith(_POOLING_ENDS) for name in architectures)
    pools |= not any(fields.get("cached", True) for fields in layers)
    return ModelTraits(
        is_mm_prefix_lm=not language_model_only and any(fields["spans"] for fields in layers),
        is_diffusion=getattr(config, "canvas_length", None) is not None,
        is_hybrid=any(part in kind for kind in kinds for part in _STATE_TYPES),
        is_attention_free=not layers,
        is_encoder_decoder=getattr(config, "is_encoder_decoder", False),
        attention_chunk_size=getattr(text, "attention_chunk_size", None),
        runner_type="pooling" if pools else "generate",
    )


def check_layers_can_select(config: Any) -> None:
    """Refuse the models whose layers, which a server checks as it builds them, cannot select."""
    if config.model_type == "hrm_text":
        raise ValueError(
            "this model attends to its prompt in both directions, as a prefix LM, and non-causal "
            'attention cannot select blocks: set "sparse": "off"'
        )
    if getattr(config, "param_sink_number", 0):
        raise ValueError(
            "this model writes static sink tokens into the cache, which it cannot do to pages that "
            'hold summaries: set "sparse": "off"'
        )


def _rope(config: Any) -> dict[str, Any]:
    return getattr(config, "rope_parameters", None) or {}


def max_length(config: Any) -> int | None:
    """The longest context that the config states, with its RoPE scaling."""
    if (length := getattr(config, "max_position_embeddings", None)) is None:
        return None
    rope = _rope(config)
    if rope.get("rope_type") in ("linear", "dynamic") and "gemma3" not in config.model_type:
        return int(length * (rope.get("factor") or 1))
    return length


def _is_encoder(config: Any) -> bool:
    masked = any("MaskedLM" in name for name in getattr(config, "architectures", None) or ())
    bidirectional = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    bert = "bert" in config.model_type and not getattr(config, "is_decoder", False)
    return masked or bidirectional or bert or not getattr(config, "is_causal", True)


def _options(whole: Any, layer: Any, window: int | None) -> dict[str, Any]:
    def has(*keys: str) -> bool:
        return any(getattr(layer, key, None) for key in keys)

    sinks = layer.model_type in _WITH_SINKS or has("attention_sinks")
    if window:
        sinks |= has("swa_attention_sink_enabled", "add_swa_attention_sink_bias")
    spans = bool(getattr(whole, "is_mm_prefix_lm", whole.model_type in _WITH_SPANS))
    # Gemma 4's images see themselves only in windowed layers, and only within the window.
    in_window = getattr(layer, "use_bidirectional_attention", None) == "vision" and bool(window)
    alibi = has("alibi") or getattr(getattr(layer, "attn_config", None), "alibi", False)
    return {
        "window": window,
        "softcap": has("attn_logit_softcapping"),
        "alibi": alibi or layer.model_type in _WITH_ALIBI,
        "alibi_sqrt": layer.model_type in _WITH_ALIBI_SQRT,
        "sinks": sinks,
        "spans": spans or in_window,
        "spans_in_window": in_window,
    }
