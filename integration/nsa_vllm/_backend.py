"""What the backend tells vLLM: the features that it has, and the cache that it wants."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from vllm.logger import init_logger
from vllm.v1.attention.backend import AttentionBackend, AttentionType, MultipleOf
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout

from nsa_backend._serving import BLOCK_SIZE, FLOAT_DTYPES, HEAD_DIMS, Method, describe_summaries

from ._impl import NSARocmImpl
from ._metadata import NSARocmMetadataBuilder
from ._names import BACKEND_NAME
from ._settings import current_config, head_sizes, settings_of
from ._support import CACHE_DTYPES, with_advice

logger = init_logger("vllm.nsa_rocm")


def _method() -> Method:
    return settings_of(current_config()).method


class NSARocmBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = list(FLOAT_DTYPES)
    supported_kv_cache_dtypes: ClassVar[list[str]] = CACHE_DTYPES
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return BACKEND_NAME

    @staticmethod
    def get_impl_cls() -> type[NSARocmImpl]:
        return NSARocmImpl

    @staticmethod
    def get_builder_cls() -> type[NSARocmMetadataBuilder]:
        return NSARocmMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        summary = _method().summary
        return [MultipleOf(16 if summary is None else summary.block)]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        """With pages of 64, a tile of keys needs one page lookup."""
        return max(default_block_size, BLOCK_SIZE)

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        """Make room for summaries in each page, so that vLLM counts them and copies them too."""
        if (summary := _method().summary) is None:
            return spec
        dims = spec.head_size, spec.head_size_v
        room = summary.elements_per_token(dims, spec.dtype, head_sizes(current_config()))
        if not settings_of(current_config()).head:  # see `drop_unused_summaries`
            logger.info_once("%s", describe_summaries(room / (sum(dims) + room)))
        return replace(spec, state_content_bytes=(sum(dims) + room) * spec.dtype.itemsize)

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """First those in which a head of a page is contiguous, which summaries need."""
        by_head = KVCacheLayout.LBHNC, KVCacheLayout.BLHNC
        if _method().summary is not None:
            return by_head
        return tuple(dict.fromkeys((*by_head, *KVCacheLayout)))

    @classmethod
    def validate_configuration(cls, *arguments: Any, **options: Any) -> list[str]:
        reasons = super().validate_configuration(*arguments, **options)
        return [with_advice(reason) for reason in reasons]

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size in HEAD_DIMS

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return head_size_v in HEAD_DIMS

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in list(AttentionType)

    supports_sliding_window = supports_sink = staticmethod(lambda: True)
    supports_alibi_sqrt = supports_mm_prefix = staticmethod(lambda: True)
    supports_non_causal = supports_batch_invariance = staticmethod(lambda: not _method().selects)
