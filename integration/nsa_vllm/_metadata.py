"""vLLM's batch, translated into the library's `BatchMetadata`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, ClassVar

import numpy as np
import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    max_decode_query_len,
)
from vllm.v1.attention.backends.utils import fill_mm_prefix_query_ranges
from vllm.v1.kv_cache_interface import AttentionSpec

from nsa_backend._serving import BatchMetadata, PlanCache

from ._exact_requests import EXACT_ROWS
from ._layers import other_backends
from ._names import drafts_for_itself

logger = init_logger("vllm.nsa_rocm")


@dataclass
class NSARocmMetadata:
    """One step's batch and plans, for a group of layers. A *span* is the tokens of one image.

    All that it holds must be a field, since vLLM's wrappers copy no other attribute.
    """

    plans: PlanCache
    plans_without_spans: PlanCache
    # For vLLM's own code, such as cross attention and connectors.
    num_actual_tokens: int
    slot_mapping: torch.Tensor
    # The image spans. In vLLM 0.35, Gemma 4 keeps its global layers causal by setting this to None.
    mm_prefix_query_range_tensor: torch.Tensor | None

    def plans_for(self, layer: Any) -> PlanCache:
        """The batch and its plans, as one of vLLM's layers sees them.

        Gemma 4's windowed layers see an image both ways and its global ones do not, and without the
        hybrid cache manager they share this object. vLLM 0.36 tells them apart by `use_mm_prefix`.
        vLLM 0.35 sets that on both, so there the windowed ones are known by clamping their spans.
        """
        was_cleared = self.mm_prefix_query_range_tensor is None
        if not layer.use_mm_prefix or (was_cleared and not layer.mm_prefix_clamp_sliding_window):
            return self.plans_without_spans
        return self.plans


def _keeping_runner_batch(build: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a subclass's `build`, so that the base class can see the batch that the runner gave."""

    @wraps(build)
    def wrapped(
        self: "NSARocmMetadataBuilder",
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Any:
        outer = self._runner_batch
        self._runner_batch = common_attn_metadata if outer is None else outer
        try:
            return build(self, common_prefix_len, common_attn_metadata, fast_build)
        finally:
            self._runner_batch = outer

    return wrapped


def _is_decode_flags(batch: CommonAttentionMetadata) -> torch.Tensor:
    """Which of the batch's requests are past their prompt. Padding at the end may be left out."""
    if batch.is_prefilling is not None:
        return ~batch.is_prefilling[: batch.num_reqs]
    # An encoder-decoder's runner does not say. It neither chunks prompts nor caches prefixes, so
    # a request with keys before its queries is generating.
    lengths = batch.seq_lens_cpu_upper_bound[: batch.num_reqs]
    queries = batch.query_start_loc_cpu.diff()[: len(lengths)]
    return lengths[: len(queries)] > queries


class NSARocmMetadataBuilder(AttentionMetadataBuilder):
    """vLLM calls `build` once a step, and hands the result to each layer's `forward`.

    Flags and spans go into buffers that last, so that a CUDA graph's replay reads the new values.
    """

    _cudagraph_support: ClassVar[Any] = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True
    is_for_drafts = False  # in the lossless mode, the only batches that select
    _runner_batch: CommonAttentionMetadata | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        """Keep the runner's batch, since vLLM's subclasses pass on one with no `is_prefilling`."""
        super().__init_subclass__(**options)
        if "build" in vars(cls):
            cls.build = _keeping_runner_batch(cls.build)  # type: ignore[method-assign]

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._decode_len = max_decode_query_len(vllm_config)
        largest_graph = vllm_config.compilation_config.max_cudagraph_capture_size or 0
        tokens = max(vllm_config.scheduler_config.max_num_batched_tokens, largest_graph)
        self._is_decode = self._force_exact = self._spans = None
        layers = vllm_config.compilation_config.static_forward_context
        # Builders are made at start-up, so this also refuses the layers that cannot select.
        methods = [layers[name].impl.method_for(layers[name]) for name in layer_names]
        self._lossless = drafts_for_itself(vllm_config)
        if any(method.reads_is_decode for method in methods) and not self._lossless:
            self._is_decode = torch.zeros(tokens, dtype=torch.bool, device=device)
            self._force_exact = torch.zeros_like(self._is_decode)
        if vllm_config.model_config.is_mm_prefix_lm:
            self._spans = torch.full((tokens, 2), -1, dtype=torch.int32, device=device)
        if others := other_backends(layers):
            logger.warning_once(
                "Some of this model's layers run on %s, and nsa_rocm and its settings do not "
                "apply to them.",
                " and ".join(others),
            )

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> NSARocmMetadata:
        batch = common_attn_metadata
        # A lossless server's step without drafts runs the kernels of a server without speculation.
        one_each = self._lossless and batch.max_query_len == 1
        ours = BatchMetadata(
            batch.block_table_tensor,
            batch.query_start_loc,
            batch.seq_lens[: batch.num_reqs],
            int(batch.max_query_len),  # a NumPy integer for chunked layers
            is_decode=self._upload_is_decode(batch),
            max_decode_len=1 if one_each else self._decode_len,
            causal=batch.causal,
            spans=self._upload_spans(batch),
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            exact=self._lossless and not self.is_for_drafts,
            force_exact=self._upload_force_exact(batch),
            max_seq_len=int(batch.max_seq_len),
        )
        plans = PlanCache(ours)
        return NSARocmMetadata(
            plans,
            plans if ours.spans is None else PlanCache(ours._replace(spans=None)),
            num_actual_tokens=batch.num_actual_tokens,
            slot_mapping=batch.slot_mapping,
            mm_prefix_query_range_tensor=ours.spans,
        )

    def update_draft_decode_metadata(self, metadata: NSARocmMetadata) -> None:
        """Nothing to do: every forward pass plans again, from the live lengths."""

    def _upload_is_decode(self, batch: CommonAttentionMetadata) -> torch.Tensor | None:
        """Upload which requests are past their prompt, whose last token can look like a decode."""
        if self._is_decode is None:
            return None
        flags = torch.zeros(batch.num_reqs, dtype=torch.bool)
        # Only chunked layers get other requests than the runner's, and they do not select.
        original = self._runner_batch or batch
        known = _is_decode_flags(original)
        in_prompt = torch.from_numpy(EXACT_ROWS.in_prompt(original))
        flags[: len(known)] = known & ~in_prompt[: len(known)]
        return async_tensor_h2d(flags, out=self._is_decode[: batch.num_reqs])

    def _upload_force_exact(self, batch: CommonAttentionMetadata) -> torch.Tensor | None:
        """Upload which requests must not select."""
        if self._force_exact is None:
            return None
        flags = EXACT_ROWS.flags(self._runner_batch or batch)
        async_tensor_h2d(flags, out=self._force_exact[: len(flags)])
        return self._force_exact[: batch.num_reqs]

    def _upload_spans(self, batch: CommonAttentionMetadata) -> torch.Tensor | None:
        """Upload the span of each token of an image, which sees all of it, and -1 for others."""
        if self._spans is None:
            return None
        spans = np.full((batch.num_actual_tokens, 2), -1, dtype=np.int32)
        starts, lengths = batch.query_start_loc_cpu, batch.seq_lens_cpu_upper_bound
        fill_mm_prefix_query_ranges(spans, batch.mm_req_doc_ranges, starts, lengths)
        self._spans[len(spans) :] = -1
        async_tensor_h2d(spans, out=self._spans[: len(spans)])
        return self._spans
