"""transformers' attention interface, on `paged_attention`."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from nsa_backend import SparseConfig, paged_attention
from nsa_backend._serving import HEAD_DIMS

from ._cache import Cached, PagedLayer, Update
from ._prompt import generated_among
from ._refusals import architecture_of, refuse
from ._step import OtherMask, Step

_UNSUPPORTED = ("position_bias", "head_mask", "sinks", "indices", "block_indices", "cu_seq_lens_q")
"""Options that some models pass, and that would change the result."""

_FEW_QUERIES = 8  # unless it is told, `paged_attention` takes a row of so few to be generating


@torch.compiler.disable  # its shapes depend on the padding
def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: Any,
    value: Any,
    attention_mask: Any = None,
    *,
    sparse: SparseConfig | None,
    exact_layers: int,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """From `query` [batch, heads, queries, dim] to [batch, queries, heads, v_dim]."""
    name, update = architecture_of(module), _update_of(key, value)
    _refuse_unsupported(name, query, update, options)
    step = _step(module, query, key, attention_mask, options)
    is_global = step.causal and step.window is None
    selects = is_global and sparse is not None and _layer_index(module) >= exact_layers
    is_kept = hasattr(key, "nsa_rocm_update")  # then a later layer may select from these pages
    if is_global and not is_kept and key.shape[2] > step.queries:
        warnings.warn(
            "nsa_rocm copies this cache into pages in every step, since generate did not make it, "
            "or since the model changes what it has cached.",
            stacklevel=1,
        )
    k, v = update.k, update.v
    if torch.is_autocast_enabled(device := query.device.type):
        query, k, v = (x.to(torch.get_autocast_dtype(device)) for x in (query, k, v))
    update.layer.store(k, v, step, sparse if selects or is_kept else None)

    run = partial(_attend_in_pages, update.layer, options)
    if sparse is None or not selects:
        return run(query, step), None
    if (generated := generated_among(step.queries, key.shape[2])) is None:
        return run(query, step, sparse=sparse), None
    parts = []
    if in_prompt := step.queries - generated:
        parts.append(
            _attend_to_prompt(run, query[:, :, :in_prompt], step.part(0, in_prompt), sparse)
        )
    if generated:
        is_decode = query.new_ones(len(query), dtype=torch.bool)
        part = step.part(in_prompt, step.queries)
        parts.append(run(query[:, :, in_prompt:], part, sparse=sparse, generating=is_decode))
    return torch.cat(parts, 1), None


def _attend_to_prompt(
    run: Callable[..., torch.Tensor], query: torch.Tensor, step: Step, sparse: SparseConfig
) -> torch.Tensor:
    """Attend with prompt tokens, and keep even a row of only a few out of sparse decode.

    Passing `generating` would do so too, but would take a workspace for every query to select.
    """
    if not sparse.prefill:
        return run(query, step)
    few = step.query_start.diff() <= _FEW_QUERIES
    out = run(query, step, rows=~few, sparse=sparse)
    return out + run(query, step, rows=few) if few.any() else out


def _attend_in_pages(
    layer: PagedLayer,
    options: dict[str, Any],
    query: torch.Tensor,
    step: Step,
    rows: torch.Tensor | None = None,
    **selection: Any,
) -> torch.Tensor:
    """Call `paged_attention`. Padding gets zeros, and so does a row for which `rows` is False."""
    q, device = query.transpose(1, 2).flatten(0, 1), query.device
    real = None if step.real_queries is None else step.real_queries.to(device)
    assert layer.pages is not None
    out = paged_attention(
        q if real is None else q[real],
        layer.pages,
        layer.block_table,
        step.query_start.to(device),
        (step.seq_lens if rows is None else step.seq_lens * rows).to(device),
        max_query_len=step.queries,
        scale=options.get("scaling"),
        window=step.window,
        softcap=options.get("softcap"),
        sinks=options.get("s_aux"),
        causal=step.causal,
        **selection,
    )
    if real is not None:
        out = out.new_zeros(len(q), *out.shape[1:]).index_copy_(0, real, out)
    return out.unflatten(0, (len(query), step.queries))


def _update_of(key: Any, value: Any) -> Update:
    """What to store, and where. Keys and values that are not our cache's get pages for one call."""
    of_key, of_value = (getattr(each, "nsa_rocm_update", None) for each in (key, value))
    if of_key is not None and of_key is of_value:
        return key.nsa_rocm_update
    for each in key, value:
        if isinstance(each, Cached):
            refuse(each.architecture, each.cause)
    return Update(PagedLayer(), key, value)


def _layer_index(module: torch.nn.Module) -> int:
    if not isinstance(index := getattr(module, "layer_idx", None), int):
        cause = f"its {type(module).__name__} has no layer_idx, which exact_layers needs"
        refuse(architecture_of(module), cause)
    return index


def _step(
    module: torch.nn.Module, query: torch.Tensor, key: Any, mask: Any, options: dict[str, Any]
) -> Step:
    """The layer's step. A model that makes no mask, as a vision tower, has no padding."""
    name, (batch, _, keys, _), queries = architecture_of(module), key.shape, query.shape[2]
    if mask is None:
        if (causal := options.get("is_causal")) is None:
            causal = getattr(module, "is_causal", True)
        real = query.new_ones(batch, keys, dtype=torch.bool)
        return Step(name, real, queries, bool(causal), options.get("sliding_window"))
    if isinstance(mask, OtherMask):
        refuse(mask.architecture, mask.cause)
    if not isinstance(mask, Step):
        refuse(
            name,
            "its attention was given a mask or a bias as a tensor, and nsa_rocm takes an "
            "attention_mask of [batch, tokens], and no other mask",
        )
    if (masked := (mask.queries, *mask.real.shape)) != (found := (queries, batch, keys)):
        refuse(name, f"its mask has (queries, batch, keys) {masked}, and its layer {found}")
    return mask


def _refuse_unsupported(
    name: str, query: torch.Tensor, update: Update, options: dict[str, Any]
) -> None:
    given = [option for option in _UNSUPPORTED if options.get(option) is not None]
    if given := given + [each for each in ("dropout", "output_attentions") if options.get(each)]:
        refuse(name, f"its attention was given {given[0]}, which nsa_rocm does not implement")
    if query.ndim != 4:
        refuse(name, f"its queries have {query.ndim} axes, and not [batch, heads, tokens, dim]")
    for dim in update.k.shape[3], update.v.shape[3]:
        if dim not in HEAD_DIMS:
            refuse(name, f"it has heads of {dim}, and sizes from 32 to 512 are supported")
    if torch.is_grad_enabled() and any(x.requires_grad for x in (query, update.k, update.v)):
        raise ValueError("nsa_rocm has no backward pass: call the model under torch.no_grad()")
