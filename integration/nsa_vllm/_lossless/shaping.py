"""Give the drafts' logits the requests' penalties, biases and filters, so that more are accepted.

None of this can change the output: vLLM verifies a draft against the very logits it was drawn from.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from vllm.v1.worker.gpu.sample.logit_bias import LogitBiasState
from vllm.v1.worker.gpu.sample.penalties import PenaltiesState
from vllm.v1.worker.gpu.sample.sampler import LogitsContext


class Shaper:
    """Shapes the logits of one round of drafts, with vLLM's own `Sampler` and `InputBatch`."""

    def __init__(self, sampler: Any, batch: Any) -> None:
        self._sampler, self._batch = sampler, batch
        self._is_needed = sampler.needs_logits_processing[batch.idx_mapping_np].any()
        self._has_penalties = sampler.penalties_state.use_penalty[batch.idx_mapping_np].any()

    def shaped(
        self, logits: torch.Tensor, tokens: torch.Tensor, positions: torch.Tensor
    ) -> torch.Tensor:
        """The logits that follow `tokens`, before temperature, and -inf where a filter cuts."""
        if not self._is_needed:
            return logits
        batch, states = self._batch, self._sampler.sampling_states
        requests = batch.idx_mapping, batch.idx_mapping_np
        context = LogitsContext(
            expanded_idx_mapping=batch.idx_mapping,
            idx_mapping=batch.idx_mapping,
            idx_mapping_np=batch.idx_mapping_np,
            expanded_local_pos=torch.zeros_like(batch.expanded_local_pos[: len(tokens)]),
            input_ids=tokens,
            pos=positions,
            seq_lens_upper_bound_np=batch.seq_lens_cpu_upper_bound.numpy(),
        )
        biased = logits.to(torch.float32, copy=True)
        for processor in self._sampler.logits_processors:
            if isinstance(processor, LogitBiasState | PenaltiesState):  # others may keep state
                biased = processor.apply(biased, context)
        filtered = biased.clone()
        states.apply_temperature(filtered, *requests)
        states.apply_min_p(filtered, *requests)
        filtered = states.apply_top_k_top_p(filtered, *requests)
        return biased.masked_fill_(filtered.isneginf(), -torch.inf).to(logits.dtype)

    @contextmanager
    def counting(self, drafts: torch.Tensor) -> Iterator[None]:
        """Let the penalties count the drafts [requests, n] as output, for the time being."""
        if not self._has_penalties or not drafts.shape[1]:
            yield
            return
        counts = self._sampler.penalties_state.output_bin_counts
        index = (self._batch.idx_mapping[:, None] * counts.stride(0) + drafts).flatten()
        ones = torch.ones_like(index, dtype=counts.dtype)
        counts.view(-1).index_add_(0, index, ones)
        yield
        counts.view(-1).index_add_(0, index, ones, alpha=-1)
