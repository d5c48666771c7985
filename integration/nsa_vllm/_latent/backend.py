"""What the backend tells vLLM of latent attention, and how vLLM comes to ask these classes."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import AttentionBackend, MultipleOf
from vllm.v1.kv_cache_interface import KVCacheLayout

from nsa_backend._serving import BLOCK_SIZE, FLOAT_DTYPES
from nsa_vllm._names import BACKEND_NAME, is_ours
from nsa_vllm._support import CACHE_DTYPES, with_advice

from .impl import PACKED, DsaImpl, MlaImpl
from .metadata import DsaMetadataBuilder, MlaMetadataBuilder


class _LatentPages(AttentionBackend):
    """A backend whose cache has one row for each token."""

    supported_dtypes: ClassVar[list[torch.dtype]] = list(FLOAT_DTYPES)
    supported_kv_cache_dtypes: ClassVar[list[str]] = CACHE_DTYPES

    @staticmethod
    def get_name() -> str:
        return BACKEND_NAME

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(16)]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return max(default_block_size, BLOCK_SIZE)


class MlaBackend(_LatentPages):
    is_mla = staticmethod(lambda: True)
    get_impl_cls = staticmethod(lambda: MlaImpl)
    get_builder_cls = staticmethod(lambda: MlaMetadataBuilder)


class DsaBackend(_LatentPages):
    supported_kv_cache_dtypes: ClassVar[list[str]] = [*CACHE_DTYPES, PACKED]
    is_mla = is_sparse = supports_sink = staticmethod(lambda: True)
    get_impl_cls = staticmethod(lambda: DsaImpl)
    get_builder_cls = staticmethod(lambda: DsaMetadataBuilder)

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """Those that keep the layers apart, so that a token's slot is a number of rows."""
        return KVCacheLayout.LBHNC, KVCacheLayout.LBNHC


class IndexerBackend(_LatentPages):
    """For the indexer's cache, which needs a batch and has no attention of its own."""

    get_builder_cls = staticmethod(lambda: DsaMetadataBuilder)


def choose_backend(
    choose: Callable[..., Any], backend: Any, attn_selector_config: Any, **more: Any
) -> Any:
    """vLLM has one class for each name, and a class is either for MLA or not."""
    if not (attn_selector_config.use_mla and is_ours(backend)):
        return choose(backend, attn_selector_config, **more)
    ours = DsaBackend if attn_selector_config.use_sparse else MlaBackend
    asked = attn_selector_config._asdict()
    if reasons := ours.validate_configuration(device_capability=None, **asked):
        raise ValueError(
            f"nsa_rocm cannot serve this latent attention (MLA), with a cache of "
            f"{asked['kv_cache_dtype']}: {'; '.join(map(with_advice, reasons))}"
        )
    return ours


def choose_prefill_backend(choose: Callable[..., Any], vllm_config: Any) -> Any:
    """Our layers prefill by themselves, so the class that vLLM builds for them gives None."""
    attention = vllm_config.attention_config
    if not is_ours(attention.backend_per_kind.get("mla_attention", attention.backend)):
        return choose(vllm_config)
    if attention.mla_prefill_backend is not None:
        raise ValueError("nsa_rocm runs MLA's prefill itself: leave out mla_prefill_backend")
    return lambda **_: None
