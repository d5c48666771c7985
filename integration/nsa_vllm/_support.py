"""What the backend refuses at start-up, each with what to do instead."""

from typing import Any

from nsa_backend._serving import (
    USE_ANOTHER,
    ServerConfig,
    check_max_length,
    check_model_can_select,
    trained_with,
)

from ._compat import NEEDED_FOR_LOSSLESS
from ._connectors import refusal
from ._names import VLLM, drafts_for_itself
from ._settings import served_model

CACHE_DTYPES = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2"]

_GO_EXACT = 'set "sparse": "off", unless the checkpoint is NSA'

# By the start of the reason that vLLM gives.
_ADVICE = {
    "MLA": "this model does not ask for its backend as DeepSeek-V3 does; leave out the flag",
    "kv_cache_dtype": f"set --kv-cache-dtype to one of {', '.join(CACHE_DTYPES)}",
    "head_size": f"heads of 32 to 512 are; {USE_ANOTHER}",
    "block_size": "leave out --block-size, or make it a multiple of 16 and of a selected block, "
    "which is 64 tokens unless an NSA checkpoint says less",
    "DCP": "turn off decode context parallelism",
    "PCP": "turn off prefill context parallelism",
    "batch invariance": f"it needs exact attention; {_GO_EXACT}",
    "non-causal attention": f"it needs exact attention; {_GO_EXACT}",
}


def with_advice(reason: str) -> str:
    advice = next((text for key, text in _ADVICE.items() if reason.startswith(key)), USE_ANOTHER)
    return f"{reason} ({advice})"


def check_server(vllm_config: Any, config: ServerConfig) -> None:
    """Refuse the combinations that vLLM's own questions to a backend do not cover."""
    model = served_model(vllm_config)
    check_max_length(vllm_config.model_config.max_model_len, "--max-model-len")
    _check_draft(vllm_config.speculative_config)
    if config.drafts and not drafts_for_itself(vllm_config):
        raise ValueError(
            '"sparse": "lossless" sets up speculation as vLLM reads its arguments, and did not get '
            "to: give --attention-backend nsa_rocm, and let the plugin nsa_rocm load"
        )
    if config.drafts:
        VLLM.require_names(NEEDED_FOR_LOSSLESS)
    if config.trained:
        ranks = vllm_config.parallel_config.tensor_parallel_size
        config.method.check_model(model.get_total_num_kv_heads(), ranks, model.get_sliding_window())
    check_model_can_select(config, model)
    if config.method.summary is not None and (reason := refusal(vllm_config.kv_transfer_config)):
        raise ValueError(
            f"selection keeps summaries inside each page, and {reason}. Use NixlConnector, "
            f"MoRIIOConnector or OffloadingConnector as they come, or {_GO_EXACT}."
        )


def _check_draft(speculation: Any) -> None:
    if speculation is None or speculation.method != "draft_model":
        return
    kind = trained_with(speculation.draft_model_config.hf_text_config)
    if kind is not None and not kind.has_dense_form:
        raise ValueError(
            f"a draft model runs dense, which this {kind.name.upper()} checkpoint cannot: "
            "choose another draft model"
        )
