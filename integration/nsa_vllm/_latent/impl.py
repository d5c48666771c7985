"""One of vLLM's layers of latent attention, translated into the library's `Layer`."""

from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch.utils.weak import WeakIdKeyDictionary
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.v1.attention.backend import MLAAttentionImpl, max_decode_query_len

from nsa_backend import LatentCache
from nsa_backend._serving import (
    ABSORBED,
    BLOCK_SIZE,
    USE_ANOTHER,
    Dsa,
    Heads,
    Layer,
    LayerSpec,
    Limits,
    PackedLatentCache,
    check_latent_sizes,
    check_runnable,
    compiles_kernels,
    make_score_mod,
    refuse_options,
    start_up_lines,
    store_latents,
    warm_up_expansion,
)
from nsa_vllm._entries import enter_layer
from nsa_vllm._fusions import LATENT_PASSES, turn_off_fusions
from nsa_vllm._impl import fp8_dtype
from nsa_vllm._settings import settings_of
from nsa_vllm._support import check_server

from .metadata import LatentMetadata

logger = init_logger("vllm.nsa_rocm")
PACKED = "fp8_ds_mla"


class MlaImpl(MLAAttentionImpl):
    """In each step vLLM calls `do_kv_cache_update`, and then one or both forms of attention.

    vLLM itself absorbs the projections, before and after `forward_mqa`.
    """

    supports_pcp = False
    _sinks: torch.Tensor | None = None
    _is_warm = False  # vLLM asks for the workspace again as it captures graphs

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        kv_cache_dtype: str,
        attn_type: str,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        qk_head_dim: int,
        v_head_dim: int,
        kv_b_proj: Any,
        **unknown: Any,
    ) -> None:
        refuse_options(unknown)
        check_latent_sizes(kv_lora_rank, qk_rope_head_dim)
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.kv_cache_dtype, self.kv_lora_rank = kv_cache_dtype, kv_lora_rank
        self._dtype, self._kv_b_proj = torch.get_default_dtype(), kv_b_proj
        self.expanded = Heads(num_heads, qk_head_dim, v_head_dim, self._dtype.itemsize)

        vllm_config = get_current_vllm_config()
        config = settings_of(vllm_config)
        check_server(vllm_config, config)
        if vllm_config.lora_config is not None:
            raise ValueError(f"nsa_rocm does not serve LoRA with latent attention: {USE_ANOTHER}")
        if config.trained != self.is_sparse:
            raise ValueError(
                f"nsa_rocm serves DSA only in all of a model's layers or in none: {USE_ANOTHER}"
            )
        enter_layer(vllm_config)
        turn_off_fusions(vllm_config.compilation_config.pass_config, LATENT_PASSES)
        self._method = config.method if self.is_sparse else ABSORBED
        if kv_cache_dtype == PACKED:
            if (kv_lora_rank, qk_rope_head_dim) != (512, 64):
                raise ValueError(f"{PACKED} is for latents of 512 + 64: use --kv-cache-dtype fp8")
            self._method = Dsa(replace(config.method.config, packed=True))
        scheduler, max_len = vllm_config.scheduler_config, vllm_config.model_config.max_model_len
        decode_tokens = scheduler.max_num_seqs * max_decode_query_len(vllm_config)
        self._limits = Limits(scheduler.max_num_batched_tokens, decode_tokens, max_len)
        self._modules = vllm_config.compilation_config.static_forward_context
        self._caches = WeakIdKeyDictionary()  # as in `NSARocmImpl`
        self._device = torch.empty(0, device=vllm_config.device_config.device_type).device
        self._cache_dtype = fp8_dtype(kv_cache_dtype, self._device) or self._dtype
        check_runnable(self._dtype, self._cache_dtype, self._device)
        for line in start_up_lines(replace(config, method=self._method), self._device):
            logger.info_once("%s", line)

    @cached_property
    def layer(self) -> Layer:
        return Layer(make_score_mod(self.scale, sinks=self._sinks), self._device, self._method)

    @cached_property
    def _owner(self) -> Any:
        """vLLM's module, which not every method is given."""
        return next(each for each in self._modules.values() if getattr(each, "impl", None) is self)

    @property
    def _cache(self) -> LatentCache:
        """The library's view of the owner's cache tensor. Nothing is copied."""
        if (cache := self._caches.get(pool := self._owner.kv_cache)) is None:
            rows = pool.view(self._cache_dtype)
            if self.kv_cache_dtype == PACKED:
                cache = PackedLatentCache(rows)
            else:
                scale = self._owner._k_scale if rows.itemsize == 1 else 1.0
                cache = LatentCache(rows, self.kv_lora_rank, scale)
            if self.is_sparse:
                cache._check_single_tokens()
            self._caches[pool] = cache
        return cache

    def _project(self, latents: torch.Tensor) -> torch.Tensor:
        return self._kv_b_proj(latents)[0]

    def reserve_workspace(self) -> None:
        """vLLM is measuring memory, to size the cache."""
        sizes = self._dtype.itemsize, self._cache_dtype.itemsize
        spec = LayerSpec(self.num_heads, 1, (self.head_size, self.kv_lora_rank), *sizes)
        self.layer.reserve_workspace(self._device, spec, self._limits)
        if not self.is_sparse and compiles_kernels(self._device) and not self._is_warm:
            self._is_warm, shape = True, (1, BLOCK_SIZE, self.head_size)
            page = torch.zeros(shape, dtype=self._cache_dtype, device=self._device)
            cache = LatentCache(page, self.kv_lora_rank, 2.0)  # a scale takes more room
            warm_up_expansion(self.expanded, self._limits.tokens, cache, self._project, self._dtype)

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return False

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        *_: Any,
    ) -> None:
        if kv_cache.numel() and len(slot_mapping):
            slots = slot_mapping[: len(k_pe)]
            store_latents(self._cache, kv_c_normed, k_pe.flatten(1), slots)

    def forward_mha(
        self,
        q: torch.Tensor,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: LatentMetadata,
        k_scale: torch.Tensor,
        output: torch.Tensor,
        output_scale: None = None,
    ) -> None:
        assert attn_metadata.expansion is not None
        out = output.unflatten(1, (self.num_heads, -1))
        attn_metadata.expansion.attend(out, q, self._cache, self._project, self.layer.score_mod)

    def forward_mqa(
        self, q: Any, kv_cache: torch.Tensor, attn_metadata: LatentMetadata, layer: Any
    ) -> tuple[torch.Tensor, None]:
        q = torch.cat(q, dim=-1) if isinstance(q, tuple) else q
        out = q.new_empty(*q.shape[:2], self.kv_lora_rank)
        self.layer.attend(out, q, self._cache, attn_metadata.decode, **self._inputs(len(q)))
        return out, None

    def _inputs(self, tokens: int) -> dict[str, torch.Tensor]:
        return {}


class DsaImpl(MlaImpl):
    """It attends to the positions that this layer's indexer, or an earlier one's, has listed."""

    is_sparse: ClassVar[bool] = True
    supports_dense_mha_prefill = False

    def __init__(
        self,
        *,
        topk_indices_buffer: torch.Tensor,
        indexer: Any,
        index_group_builder: Any = None,
        sinks: torch.Tensor | None = None,
        **rest: Any,
    ) -> None:
        super().__init__(**rest)
        if indexer is not None and not getattr(
            getattr(indexer, "indexer_op", None), "is_ours", False
        ):
            model = get_current_vllm_config().model_config.architecture
            raise ValueError(
                f"{model} has an indexer of its own, and nsa_rocm runs only those of "
                f"DeepSeek-V3.2, GLM-5 and Hy4's text model: {USE_ANOTHER}"
            )
        self._sinks = sinks
        self.topk_indices_buffer = topk_indices_buffer  # a draft may be given its target's

    def record_logical_topk_ready(self) -> None:
        """Nothing to do: the indexer runs on this stream."""

    def _inputs(self, tokens: int) -> dict[str, torch.Tensor]:
        return {"token_indices": self.topk_indices_buffer[:tokens]}
