"""What the lossless mode changes in vLLM's config, and the arguments that it refuses."""

from collections.abc import Callable
from typing import Any

from vllm.config import SpeculativeConfig
from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

from nsa_backend._serving import check_can_draft, lossless_refusal
from nsa_vllm._names import SPECULATIVE_METHOD, drafts_for_itself, is_chosen_by
from nsa_vllm._settings import settings_in

_SCHEDULER = "nsa_vllm._lossless.scheduler.scheduler_for"


class SelfDraftConfig(SpeculatorConfig):
    speculator_class = "nsa_vllm._lossless.drafter.SelfDrafter"
    one_token_draft_decodes = True

    @property
    def num_lookahead_tokens(self) -> int:
        """Drafts write their keys past the step's last token, so those pages must be theirs."""
        return self.num_speculative_tokens


def create_speculative_config(
    create: Callable[..., Any],
    arguments: Any,
    target_model_config: Any,
    target_parallel_config: Any,
) -> Any:
    """Give a lossless server its speculative config and its scheduler, from its `EngineArgs`.

    A server that has a draft head keeps vLLM's own.
    """
    given = create(arguments, target_model_config, target_parallel_config)
    if not is_chosen_by(arguments):
        return given
    settings = settings_in(arguments.additional_config, target_model_config, given)
    if not settings.drafts:
        if getattr(given, "custom_method", None) == SPECULATIVE_METHOD:
            raise ValueError('set "sparse": "lossless" in the place of --speculative-config')
        return given
    if given is not None:
        raise lossless_refusal(
            f"the speculative method {given.custom_method or given.method}",
            "give an MTP, EAGLE or EAGLE 3 head, or leave out --speculative-config so that the "
            'model drafts for itself, or keep the method and set "sparse": "off"',
        )
    _check_arguments(arguments, target_model_config, target_parallel_config)
    check_can_draft(target_model_config)
    arguments.scheduler_cls = _SCHEDULER
    return SpeculativeConfig(
        method=SPECULATIVE_METHOD,
        num_speculative_tokens=settings.drafts,
        draft_sample_method="probabilistic",  # greedy drafts of sampled output are mostly rejected
        target_model_config=target_model_config,
        target_parallel_config=target_parallel_config,
    )


def query_lens(get: Callable[..., Any], vllm_config: Any, *rest: Any, **more: Any) -> Any:
    """Capture CUDA graphs for the steps that have no drafts too, at every batch size."""
    usual = get(vllm_config, *rest, **more)
    if not drafts_for_itself(vllm_config):
        return usual
    return {1: vllm_config.scheduler_config.max_num_seqs, **usual}


def _check_arguments(arguments: Any, model: Any, parallel: Any) -> None:
    refused = {
        # The drafter lives on the last rank, which has only the last layers.
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        # The ranks of a mixture of experts step together, and each would decide for itself.
        "data parallelism of a mixture of experts": parallel.data_parallel_size > 1
        and model.is_moe,
        "--enable-prompt-embeds": arguments.enable_prompt_embeds,
        "--kv-sharing-fast-prefill": arguments.kv_sharing_fast_prefill,
        "--scheduler-cls": arguments.scheduler_cls not in (None, _SCHEDULER),
    }
    if what := next((what for what, used in refused.items() if used), None):
        raise lossless_refusal(what)
