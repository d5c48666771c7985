"""One vLLM attention layer, translated into the library's `Layer`."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.attention.backend import AttentionImpl, AttentionType, max_decode_query_len

from nsa_backend import PagedKVCache, _dispatch
from nsa_backend._cache import check_sparse_shape
from nsa_backend._layer import Layer
from nsa_backend._step import describe_path
from nsa_kernels.softmax import Logits

from ._metadata import NSARocmMetadata
from ._settings import server_config

logger = init_logger("vllm.nsa_rocm")


class NSARocmImpl(AttentionImpl):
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
        **extras: Any,
    ) -> None:
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.num_kv_heads, self.kv_cache_dtype = num_kv_heads, kv_cache_dtype
        vllm_config = get_current_vllm_config()
        unsupported = {
            "ALiBi": alibi_slopes,
            "logit softcap": logits_soft_cap or None,
            "layers that share KV": kv_sharing_target_layer_name,
            "speculative decoding": vllm_config.speculative_config,
            **extras,
        }
        if names := [name for name, value in unsupported.items() if value is not None]:
            raise NotImplementedError(f"nsa_rocm does not support {', '.join(names)} yet")

        self._config = server_config()
        self._config.check_checkpoint(vllm_config.model_config.hf_text_config)
        if self._config.selection is not None:
            check_sparse_shape(64, head_size)
        self._window = sliding_window
        self._max_generating = vllm_config.scheduler_config.max_num_seqs
        self._max_generating *= max_decode_query_len(vllm_config)
        self._max_len = vllm_config.model_config.max_model_len
        self.layer: Layer | None = None
        self._pool: torch.Tensor | None = None
        path = describe_path(torch.device(vllm_config.device_config.device_type))
        logger.info_once("nsa_rocm runs %s, on %s.", self._config.describe(), path)

    def _layer_for(self, layer: Any, device: torch.device) -> Layer:
        """vLLM names the layer only when it runs it, first in the memory profiler."""
        if self.layer is None:
            sparse = count = None
            if self._config.selection is not None:
                index = extract_layer_index(layer.layer_name)
                sparse = self._config.selection_for(index, self._window)
            if sparse is not None:
                count = torch.zeros(1, dtype=torch.int64, device=device)
            logits = Logits(self.scale, None, None, None)
            self.layer = Layer(self.num_heads, logits, self._window, sparse, count)
        return self.layer

    def _cache_for(self, layer: Any, pool: torch.Tensor) -> PagedKVCache:
        if pool is not self._pool:
            self._pool = pool
            self._cache = PagedKVCache._over_pool(
                pool, self.head_size, layer.head_size_v, sparse=self._config.selection
            )
        return self._cache

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if kv_cache.numel() and len(slot_mapping):
            _dispatch.store(self._cache_for(layer, kv_cache), key, value, slot_mapping)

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
        ours = self._layer_for(layer, query.device)
        if attn_metadata is None:  # vLLM is measuring memory, to size the cache
            cache_bytes = layer.kv_cache_torch_dtype.itemsize
            ours.reserve_scratch(query, value, cache_bytes, self._max_generating, self._max_len)
            return output.zero_()
        ours.attend(output, query, self._cache_for(layer, kv_cache), attn_metadata.step)
        return output
