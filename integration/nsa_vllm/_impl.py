"""One vLLM attention layer, translated into the library's `Layer`."""

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import AttentionImpl, AttentionType, max_decode_query_len

from nsa_backend import PagedKVCache
from nsa_backend._serving import (
    BLOCK_SIZE,
    EXACT,
    Layer,
    LayerSpec,
    Limits,
    Method,
    check_runnable,
    gpu_of,
    make_score_mod,
    refuse_options,
    start_up_lines,
)

from ._entries import enter_layer
from ._fusions import turn_off_fusions
from ._layers import (
    check_can_hold_summaries,
    check_can_select,
    check_exact_target_attends_itself,
    is_chunked,
    layer_index,
)
from ._metadata import NSARocmMetadata
from ._settings import settings_of
from ._support import check_server

logger = init_logger("vllm.nsa_rocm")

_UNCACHED = AttentionType.ENCODER, AttentionType.ENCODER_ONLY


def fp8_dtype(name: str, device: torch.device) -> torch.dtype | None:
    """This GPU's fp8 dtype for vLLM's `kv_cache_dtype`, or None if that is not fp8."""
    if not name.startswith("fp8"):
        return None
    if name == "fp8_e5m2":
        return torch.float8_e5m2
    fnuz = torch.float8_e4m3fnuz
    return fnuz if fnuz in gpu_of(device).fp8_dtypes else torch.float8_e4m3fn


def _window_sides(window: int | None, attn_type: str) -> tuple[int, int]:
    """The keys that a query sees before and after itself, as vLLM's backends state a window."""
    if window is None:
        return -1, -1
    return window - 1, window - 1 if attn_type in _UNCACHED else 0


class NSARocmImpl(AttentionImpl):
    """In each step vLLM calls `do_kv_cache_update` and then `forward`.

    Their argument `layer` is vLLM's `Attention` module that owns this object, and `self.layer` is
    the library's `Layer`.
    """

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        use_alibi_sqrt: bool = False,
        **unknown: Any,
    ) -> None:
        refuse_options(unknown)
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.num_kv_heads, self.kv_cache_dtype = num_kv_heads, kv_cache_dtype
        self.alibi_slopes, self.sinks, self.attn_type = alibi_slopes, sinks, attn_type
        self._window, self._alibi_sqrt = sliding_window, use_alibi_sqrt
        # vLLM reads these with `getattr`, and takes a missing one to mean a plain global layer.
        self.logits_soft_cap = logits_soft_cap
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.sliding_window = _window_sides(sliding_window, attn_type)

        vllm_config = get_current_vllm_config()
        self._config = settings_of(vllm_config)
        check_server(vllm_config, self._config)
        enter_layer(vllm_config)
        turn_off_fusions(vllm_config.compilation_config.pass_config)
        self._is_global = attn_type == AttentionType.DECODER and sliding_window is None
        if (summary := self._config.method.summary) is not None:
            summary.check_shape(BLOCK_SIZE, (head_size, head_size))
        self._max_decode_tokens = vllm_config.scheduler_config.max_num_seqs
        if not self._config.drafts:  # the lossless mode's drafts select one token at a time
            self._max_decode_tokens *= max_decode_query_len(vllm_config)
        self._max_len = vllm_config.model_config.max_model_len
        self._modules = vllm_config.compilation_config.static_forward_context
        self._built_before = sum(hasattr(module, "impl") for module in self._modules.values())
        self.layer: Layer | None = None
        # Weak, since vLLM frees the cache that it profiles with before it makes the real one.
        self._caches = WeakIdKeyDictionary()
        device = torch.device(vllm_config.device_config.device_type)
        for line in start_up_lines(self._config, device):
            logger.info_once("%s", line)

    def cache_method(self, layer: Any) -> Method:
        """The method whose summaries the layer's cache keeps.

        A layer that stays exact keeps them too, since a later layer may share its cache. Where
        only a draft head selects, only the caches that it reads keep them.
        """
        if self._config.head and not any(
            layer.layer_name in (each.layer_name, each.kv_sharing_target_layer_name)
            for each in self._draft_layers()
        ):
            return EXACT
        return self._config.method if self._is_global and not is_chunked(layer) else EXACT

    def _draft_layers(self) -> list[Any]:
        """vLLM marks them once it has loaded the draft, so not while this object is built."""
        layers = (module for module in self._modules.values() if isinstance(module, Attention))
        return [layer for layer in layers if layer.is_draft_layer]

    def method_for(self, layer: Any) -> Method:
        """The method of the vLLM layer that owns this object."""
        if self._config.method.summary is not None:
            check_can_hold_summaries(layer)
        if not self.cache_method(layer).selects:
            return EXACT
        if layer.is_draft_layer != bool(self._config.head):  # the head selects, or else the model
            return EXACT
        if layer.is_draft_layer:
            return self._config.method_for(self._draft_layers().index(layer), self._window)
        index = layer_index(layer.layer_name, self._built_before)
        if (method := self._config.method_for(index, self._window)).selects:
            check_can_select(layer)
            if (target := self.kv_sharing_target_layer_name) is not None:
                check_exact_target_attends_itself(layer, self._modules[target])
        return method

    def _layer_for(self, layer: Any, query: torch.Tensor) -> Layer:
        """Build the `Layer` on first use, since vLLM passes its own layer only at run time."""
        if self.layer is not None:
            return self.layer
        device, method, slopes = query.device, self.method_for(layer), None
        check_runnable(query.dtype, fp8_dtype(self.kv_cache_dtype, device) or query.dtype, device)
        if (passed := getattr(layer, "inputs_as_key", ())) != method.inputs:
            raise ValueError(
                f"{method.name} attention takes the inputs {method.inputs}, and this model passes "
                f"{passed}: NSA needs the architecture NSAForCausalLM or LlamaNSAForCausalLM"
            )
        if self.alibi_slopes is not None:
            slopes = torch.as_tensor(self.alibi_slopes, dtype=torch.float32, device=device)
        score_mod = make_score_mod(
            self.scale, self.logits_soft_cap, self.sinks, slopes, self._alibi_sqrt
        )
        spans_in_window = layer.mm_prefix_clamp_sliding_window
        self.layer = Layer(score_mod, device, method, self._window, spans_in_window)
        return self.layer

    def _cache_for(self, layer: Any, pool: torch.Tensor) -> PagedKVCache:
        """The library's view of vLLM's cache tensor. Nothing is copied."""
        if (cache := self._caches.get(pool)) is None:
            fp8 = fp8_dtype(self.kv_cache_dtype, pool.device)
            k_scale, v_scale = (layer._k_scale, layer._v_scale) if fp8 else (1.0, 1.0)
            view, dims = pool.view(fp8 or pool.dtype), (self.head_size, layer.head_size_v)
            sparse = self.cache_method(layer).config
            cache = PagedKVCache._over_pool(view, *dims, k_scale, v_scale, sparse)
            self._caches[pool] = cache
        return cache

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if kv_cache.numel() and len(slot_mapping):
            Layer.write(self._cache_for(layer, kv_cache), key, value, slot_mapping[: len(key)])

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: NSARocmMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("nsa_rocm does not fuse output quantisation")
        ours = self._layer_for(layer, query)
        if attn_metadata is None:  # vLLM is measuring memory, to size the cache
            spec = LayerSpec(
                self.num_heads,
                self.num_kv_heads,
                dims=(self.head_size, layer.head_size_v),
                query_bytes=query.itemsize,
                cache_bytes=layer.kv_cache_torch_dtype.itemsize,
                window=ours.window,
            )
            limits = Limits(len(query), self._max_decode_tokens, self._max_len)
            ours.reserve_workspace(query.device, spec, limits)
            output.zero_()
        elif self.attn_type in _UNCACHED:
            ours.attend_uncached(output, query, key, value, attn_metadata.plans_for(layer).batch)
        else:
            inputs = dict.fromkeys(ours.method.inputs, key)  # one at most: see GatedAttention
            cache = self._cache_for(layer, kv_cache)
            ours.attend(output, query, cache, attn_metadata.plans_for(layer), **inputs)
        return output
