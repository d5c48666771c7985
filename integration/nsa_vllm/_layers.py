"""What the backend reads from vLLM's attention layers, beyond the arguments of their `impl`."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from vllm.v1.attention.backend import AttentionType

from ._names import BACKEND_NAME

_LAYER_LISTS = "layers", "layer", "blocks", "h"


def layer_index(name: str, built_before: int) -> int:
    """A layer's depth in its model, which `exact_layers` is compared with.

    Args:
        name: Such as "model.layers.3.attn". Of several numbers, the one that indexes a list of
            layers counts, so "towers.0.layers.3.attn" is at depth 3 too.
        built_before: The attention layers that precede this one, for a name that does not say.
    """
    numbers = [pair for pair in pairwise(["", *name.split(".")]) if pair[1].isdecimal()]
    depths = (number for owner, number in numbers if len(numbers) == 1 or owner in _LAYER_LISTS)
    return int(next(depths, built_before))


def is_chunked(layer: Any) -> bool:
    """Whether the layer attends within fixed chunks of the context, as most of Llama 4's do."""
    return bool(getattr(layer, "attention_chunk_size", None))


def check_can_select(layer: Any) -> None:
    """Refuse the decoder layers whose class changes attention in a way that selection cannot."""
    if layer.attn_backend.__name__.startswith("EncoderOnlyAttention_"):
        raise ValueError(
            f"{layer.layer_name} attends to its prompt in both directions, as in a prefix LM, "
            'and non-causal attention cannot select blocks: set "sparse": "off"'
        )


def check_exact_target_attends_itself(layer: Any, target: Any) -> None:
    """Refuse a selecting layer that would also select for the exact one whose cache it reads.

    With fast prefill, Gemma 4 replaces the `forward` of its last layer that has a cache by that of
    a reader.
    """
    if "forward" in vars(target.impl) and not target.impl.method_for(target).selects:
        raise ValueError(
            f"--kv-sharing-fast-prefill runs {target.layer_name}, which exact_layers keeps exact, "
            f"through {layer.layer_name}, which selects: leave the option out, or set "
            "exact_layers so that it covers both layers or neither"
        )


def check_can_hold_summaries(layer: Any) -> None:
    """Refuse the layers that write their cache themselves, and so assume vLLM's own pages."""
    if getattr(layer, "sink_len", 0):
        raise ValueError(
            f"{layer.layer_name} writes static sink tokens (sink_len) into the cache, which it "
            'cannot do to pages that hold summaries: set "sparse": "off"'
        )


def other_backends(layers: Mapping[str, Any]) -> list[str]:
    """The backends, other than this one, that the target model's decoder layers run on."""
    names = {
        layer.attn_backend.get_name()
        for layer in layers.values()
        if getattr(layer, "attn_type", None) == AttentionType.DECODER
        and hasattr(layer, "attn_backend")
        and not getattr(layer, "is_draft_layer", False)
    }
    return sorted(names - {BACKEND_NAME})
