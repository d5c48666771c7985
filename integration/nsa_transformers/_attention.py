"""transformers' attention interface, on `paged_attention`."""

import warnings
from typing import Any

import torch

from nsa_backend import SparseConfig, paged_attention

from ._cache import PagedLayer, Update
from ._step import Step

_UNSUPPORTED = ("position_bias", "head_mask", "sinks", "indices", "block_indices", "cu_seq_lens_q")
"""Options that some models pass, and that would change the result."""


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    *,
    sparse: SparseConfig | None,
    exact_layers: int,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """From `query` [batch, heads, queries, dim] to [batch, queries, heads, v_dim]."""
    _refuse_unsupported(query, key, value, options)
    (batch, _, queries, _), step = query.shape, _step(module, query, key, attention_mask, options)
    is_global = step.causal and step.window is None
    selects = is_global and sparse is not None and _layer_index(module) >= exact_layers
    if (update := getattr(key, "nsa_rocm_update", None)) is None:
        if is_global and key.shape[2] > queries:
            warnings.warn(
                "nsa_rocm copies this cache into pages in every step. Let generate make the cache.",
                stacklevel=1,
            )
        update, made_for = Update(PagedLayer(), key, value), sparse if selects else None
    else:
        made_for = sparse  # a later layer may select from this one's cache
    pages = update.layer.store(update.k, update.v, step, made_for)

    q, device = query.transpose(1, 2).flatten(0, 1), query.device
    real = None if step.real_queries is None else step.real_queries.to(device)
    out = paged_attention(
        q if real is None else q[real],
        pages,
        update.layer.block_table,
        step.query_start.to(device),
        step.seq_lens.to(device),
        max_query_len=queries,
        scale=options.get("scaling"),
        window=step.window,
        softcap=options.get("softcap"),
        sinks=options.get("s_aux"),
        sparse=sparse if selects else None,
        causal=step.causal,
    )
    if real is not None:
        out = out.new_zeros(len(q), *out.shape[1:]).index_copy_(0, real, out)
    return out.unflatten(0, (batch, queries)), None


def _layer_index(module: torch.nn.Module) -> int:
    if not isinstance(index := getattr(module, "layer_idx", None), int):
        raise ValueError(f"{type(module).__name__} has no layer_idx, which exact_layers needs")
    return index


def _step(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    mask: Any,
    options: dict[str, Any],
) -> Step:
    """The layer's step. A model that makes no mask, as a vision tower, has no padding."""
    if mask is None:
        if (causal := options.get("is_causal")) is None:
            causal = getattr(module, "is_causal", True)
        real = key.new_ones(len(key), key.shape[2], dtype=torch.bool)
        return Step(real, query.shape[2], bool(causal), options.get("sliding_window"))
    if isinstance(mask, ValueError):
        raise mask
    if not isinstance(mask, Step):
        raise ValueError("nsa_rocm takes an attention_mask of [batch, tokens], and no other mask")
    masked, found = (mask.queries, *mask.real.shape), (query.shape[2], len(key), key.shape[2])
    if masked != found:
        raise ValueError(f"the mask has (queries, batch, keys) {masked}, and the layer {found}")
    return mask


def _refuse_unsupported(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: dict[str, Any]
) -> None:
    given = [name for name in _UNSUPPORTED if options.get(name) is not None]
    if given := given + [name for name in ("dropout", "output_attentions") if options.get(name)]:
        raise ValueError(f'nsa_rocm does not implement {given[0]}: use attn_implementation="eager"')
    if torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value)):
        raise ValueError("nsa_rocm has no backward pass: call the model under torch.no_grad()")
    if key.shape[3] == 0 and not (value is key and hasattr(key, "nsa_rocm_update")):
        raise ValueError(
            "this model changes its keys or values after it caches them, so nsa_rocm cannot page "
            "them: give generate a DynamicCache of your own"
        )
