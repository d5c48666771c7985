"""What runs around transformers' own functions when a model is made, and when `generate` starts."""

import sys
from collections.abc import Callable
from typing import Any

from transformers import DynamicCache
from transformers.cache_utils import Cache, DynamicLayer

from ._cache import PagedLayer
from ._refusals import architecture_of, refuse

NAME = "nsa_rocm"


def check_the_model(choose: Callable[..., str], model: Any, *given: Any, **named: Any) -> str:
    """Refuse a model that would never call our attention."""
    chosen = choose(model, *given, **named)
    if chosen == NAME and not _uses_the_interface(model):
        cause = f"{type(model).__name__} does not use transformers' attention interface"
        refuse(architecture_of(model), cause)
    return chosen


def _uses_the_interface(model: Any) -> bool:
    """Whether all of a model's layers call transformers' attention interface.

    transformers' own test also passes a model that takes some layers from a table of classes.
    """
    names = vars(sys.modules.get(type(model).__module__, type(model)))
    if any(name.endswith("ATTENTION_CLASSES") for name in names):
        return False
    return bool(model.is_backend_compatible() or model._can_set_attn_implementation())


def page_the_cache(
    prepare: Callable[..., Any],
    model: Any,
    generation_config: Any,
    model_kwargs: dict[str, Any],
    *rest: Any,
    **more: Any,
) -> Any:
    given = dict(model_kwargs)
    result = prepare(model, generation_config, model_kwargs, *rest, **more)
    if model.config.get_text_config(decoder=True)._attn_implementation == NAME:
        _check_padding(model, model_kwargs)
        for name, made in model_kwargs.items():
            if isinstance(made, Cache):
                _page(made, architecture_of(model), is_the_users=made is given.get(name))
    return result


def _check_padding(model: Any, model_kwargs: dict[str, Any]) -> None:
    """Refuse a row that ends in padding, which has no output to draw the first token from."""
    name = "decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask"
    if (mask := model_kwargs.get(name)) is not None and not mask[:, -1].all():
        raise ValueError(
            f"a row of {name} ends in padding, and nsa_rocm computes nothing there for generate "
            "to continue from: pad on the left"
        )


def _page(made: Cache, architecture: str, is_the_users: bool) -> None:
    if made.is_compileable and type(made) is not DynamicCache:  # Mamba's is both
        raise ValueError(
            "nsa_rocm keeps its own pages, and cannot use a static cache: "
            "pass cache_implementation=None to generate"
        )
    if type(made) is DynamicCache and not (is_the_users or made.offloading):
        made.layers[:] = [
            PagedLayer(architecture) if type(each) is DynamicLayer else each for each in made.layers
        ]
