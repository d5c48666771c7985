"""The models that a vLLM server refuses under its settings, in terms that need no vLLM."""

from typing import NamedTuple

from .settings import ServerConfig


class ModelTraits(NamedTuple):
    """What a model is, under the names that vLLM's `ModelConfig` has for it."""

    is_mm_prefix_lm: bool  # whether an image's tokens see each other
    is_diffusion: bool
    is_hybrid: bool  # whether it has state-space layers
    is_attention_free: bool
    is_encoder_decoder: bool
    attention_chunk_size: int | None
    runner_type: str


def lossless_refusal(what: str, instead: str = 'set "sparse": "decode" or "off"') -> ValueError:
    return ValueError(f'"sparse": "lossless" does not work with {what}: {instead}')


def check_can_draft(model: ModelTraits) -> None:
    """Refuse a model that cannot be its own draft, as the lossless mode needs."""
    if model.is_hybrid or model.is_attention_free:
        raise lossless_refusal(  # a rejected draft could not be taken out of their state
            "state-space layers and no draft head",
            'give an MTP, EAGLE or EAGLE 3 head in --speculative-config, or set "sparse": '
            '"decode" or "off"',
        )
    refused = {
        "a model that generates no text": model.runner_type != "generate",
        "an encoder-decoder model": model.is_encoder_decoder,
        "a diffusion model": model.is_diffusion,
        "chunked local attention": model.attention_chunk_size,
    }
    if what := next((what for what, used in refused.items() if used), None):
        raise lossless_refusal(what)


def check_model_can_select(config: ServerConfig, model: ModelTraits) -> None:
    if config.mode == "all" and model.is_mm_prefix_lm:
        raise ValueError(
            "this model's image tokens also attend to later ones, which sparse prefill cannot "
            'do: set "sparse": "decode"'
        )
    if config.method.selects and model.is_diffusion:
        raise ValueError(
            "a diffusion model denoises with non-causal attention, which cannot select blocks: "
            'set "sparse": "off"'
        )
