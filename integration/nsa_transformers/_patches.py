"""All that nsa_rocm patches in transformers, and why. `register` sees that each is in effect.

The attention and its mask need no patch, since transformers has a registry for each.
"""

from nsa_backend._patching import Engine, Patch

TRANSFORMERS = Engine("transformers", tested=("5",), logger="nsa_transformers")
"""Each engine pins a minor release of its own, so only another major one is refused."""

_GENERATION = "transformers.generation.utils:GenerationMixin"

PATCHES = (
    Patch(
        "transformers.modeling_utils:PreTrainedModel.get_correct_attn_implementation",
        "nsa_transformers._hooks:check_the_model",
        "refuse a model that has an attention of its own",
    ),
    Patch(
        f"{_GENERATION}._prepare_cache_for_generation",
        "nsa_transformers._hooks:page_the_cache",
        "keep the cache in pages, and refuse a static cache and padding on the right",
    ),
    Patch(
        f"{_GENERATION}.generate",
        "nsa_transformers._prompt:with_a_prompt",
        "keep each call's prompt apart from another's",
    ),
    Patch(
        f"{_GENERATION}._prefill",
        "nsa_transformers._prompt:reading_the_prompt",
        "keep every chunk of a prompt out of sparse decode",
    ),
    Patch(
        f"{_GENERATION}._assisted_decoding",
        "nsa_transformers._prompt:after_the_prompt",
        "tell drafts from the prompt",
    ),
    Patch(
        "transformers.generation.logits_process:"
        "UnbatchedClassifierFreeGuidanceLogitsProcessor.get_unconditional_logits",
        "nsa_transformers._prompt:with_the_negative_prompt",
        "keep the negative prompt of guidance_scale out of sparse decode",
    ),
)

NEEDED = {
    "transformers.cache_utils": ("Cache", "DynamicCache", "DynamicLayer"),
    "transformers.masking_utils": (
        "AttentionMaskInterface",
        "bidirectional_mask_function",
        "prepare_padding_mask",
    ),
    "transformers.modeling_utils": (
        "AttentionInterface",
        "PreTrainedModel._can_set_attn_implementation",
        "PreTrainedModel.is_backend_compatible",
    ),
}
"""What the adapter calls in transformers, and does not patch."""
