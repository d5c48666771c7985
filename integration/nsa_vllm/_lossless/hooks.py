"""Make the one setting set up vLLM's speculation. Every process imports this, so it is light.

vLLM has no plugin point before its config is final, so two of its methods are wrapped. Each
behaves as before unless the lossless mode is on.
"""

from collections.abc import Callable
from typing import Any

from nsa_vllm._arguments import chooses_backend
from nsa_vllm._hooks import around
from nsa_vllm._names import SPECULATIVE_METHOD, drafts_for_itself


def install() -> None:
    from vllm.config import VllmConfig
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

    register_speculative_method(SPECULATIVE_METHOD, "nsa_vllm._lossless.config.SelfDraftConfig")
    around(EngineArgs, "create_speculative_config", _speculative_config)
    around(VllmConfig, "get_decode_cudagraph_query_lens", _graph_query_lens)


def _speculative_config(
    create: Callable[..., Any],
    arguments: Any,
    target_model_config: Any,
    target_parallel_config: Any,
) -> Any:
    given = create(arguments, target_model_config, target_parallel_config)
    if not chooses_backend(arguments):
        return given
    from .config import set_up

    return set_up(arguments, given, target_model_config, target_parallel_config)


def _graph_query_lens(get: Callable[..., Any], vllm_config: Any, *rest: Any, **more: Any) -> Any:
    """A step with no drafts gets graphs too, at every batch size."""
    usual = get(vllm_config, *rest, **more)
    if not drafts_for_itself(vllm_config):
        return usual
    return {1: vllm_config.scheduler_config.max_num_seqs, **usual}
