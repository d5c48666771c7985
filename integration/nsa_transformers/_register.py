"""Adds the backend to transformers: its attention, its mask, and the cache of `generate`."""

from functools import cache, partial, wraps
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, GenerationMixin
from transformers.cache_utils import Cache, DynamicLayer

from nsa_backend import SparseConfig
from nsa_backend._serving import ServerConfig

from ._attention import attend
from ._cache import PagedLayer
from ._step import step_of

_NAME = "nsa_rocm"


def register(
    sparse: SparseConfig | None = None, exact_layers: int = ServerConfig.exact_layers
) -> None:
    """Make `attn_implementation="nsa_rocm"` available. A later call replaces the settings.

    Args:
        sparse: How to select, or None for exact attention.
        exact_layers: This many first layers stay exact, as windowed and bidirectional ones do.
    """
    if not isinstance(sparse, SparseConfig | None):
        raise TypeError(f"sparse must be a SparseConfig or None, not {type(sparse).__name__}")
    if type(exact_layers) is not int or exact_layers < 0:
        raise ValueError(f"exact_layers must be an integer from 0, not {exact_layers!r}")
    AttentionInterface.register(_NAME, partial(attend, sparse=sparse, exact_layers=exact_layers))
    AttentionMaskInterface.register(_NAME, step_of)
    _page_the_caches_of_generate()


@cache
def _page_the_caches_of_generate() -> None:
    prepare = GenerationMixin._prepare_cache_for_generation

    @wraps(prepare)
    def prepare_paged(
        model: Any, generation_config: Any, model_kwargs: dict[str, Any], *rest: Any, **more: Any
    ) -> Any:
        given = dict(model_kwargs)
        result = prepare(model, generation_config, model_kwargs, *rest, **more)
        if model.config.get_text_config(decoder=True)._attn_implementation == _NAME:
            for name, made in model_kwargs.items():
                if isinstance(made, Cache):
                    _page(made, is_the_users=made is given.get(name))
        return result

    GenerationMixin._prepare_cache_for_generation = prepare_paged


def _page(made: Cache, is_the_users: bool) -> None:
    if made.is_compileable:
        raise ValueError(
            "nsa_rocm keeps its own pages, and cannot use a static cache: "
            "pass cache_implementation=None to generate"
        )
    if type(made) is DynamicCache and not (is_the_users or made.offloading):
        made.layers[:] = [
            PagedLayer() if type(each) is DynamicLayer else each for each in made.layers
        ]
