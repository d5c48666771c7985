"""The CUDA graphs of the lossless mode's plain steps."""

from collections.abc import Callable
from typing import Any

from nsa_vllm._names import drafts_for_itself


def query_lens(get: Callable[..., Any], vllm_config: Any, *rest: Any, **more: Any) -> Any:
    """A step with no drafts gets graphs too, at every batch size."""
    usual = get(vllm_config, *rest, **more)
    if not drafts_for_itself(vllm_config):
        return usual
    return {1: vllm_config.scheduler_config.max_num_seqs, **usual}
