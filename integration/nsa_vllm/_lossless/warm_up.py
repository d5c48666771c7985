"""Compile the one variant of vLLM's verification that its own warm-up leaves out."""

from typing import Any

import torch
from vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils import rejection_sample


def verify_with_temperature_alone(drafter: Any, batch: Any) -> None:
    """Verify a draft on float32 logits that no filter has cut. `batch` gives the dtypes.

    vLLM warms up greedy requests, and those with every filter on.
    """
    requests = batch.idx_mapping.new_zeros(2)
    rejection_sample(
        torch.zeros(2, drafter.vocab_size, device=requests.device),
        drafter.draft_logits,
        batch.input_ids.new_zeros(2),
        batch.cu_num_logits.new_tensor([0, 2]),
        batch.positions.new_zeros(2),
        requests[:1],
        requests,
        batch.expanded_local_pos.new_tensor([0, 1]),
        torch.zeros_like(drafter.temperature),  # so that no draft's logits are read
        drafter.seeds,
        drafter.num_speculative_steps,
        use_fp64=drafter.use_fp64_gumbel,
    )
