"""vLLM's scheduler, which asks a `DraftPolicy` whether each step is followed by drafts."""

import time
from statistics import fmean
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler

from nsa_vllm._settings import settings_in


def _only_decodes(step: SchedulerOutput) -> bool:
    most = len(step.num_scheduled_tokens) + sum(
        map(len, step.scheduled_spec_decode_tokens.values())
    )
    return 0 < step.total_num_scheduled_tokens <= most and not step.scheduled_new_reqs


class DraftingScheduler(Scheduler):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._policy = settings_in(self.vllm_config.additional_config).draft_policy()
        self._last_output = time.perf_counter()

    def _update_after_schedule(self, step: SchedulerOutput) -> None:
        contexts = {}
        for request_id, tokens in step.num_scheduled_tokens.items():
            request = self.requests[request_id]
            if request.num_computed_tokens + tokens >= request.num_tokens:  # past its prompt
                contexts[request_id] = request.num_tokens
        if not self._policy.wants_drafts(contexts, timeable=_only_decodes(step)):
            step.num_spec_tokens_to_schedule = 0
        super()._update_after_schedule(step)

    def update_from_output(self, step: SchedulerOutput, output: Any) -> Any:
        """Tell the policy what this step gave, and how long it took with its drafts."""
        since, self._last_output = self._last_output, time.perf_counter()
        sampled = zip(output.req_ids, output.sampled_token_ids, strict=False)
        drafts = step.scheduled_spec_decode_tokens
        verified = [len(tokens) for request_id, tokens in sampled if request_id in drafts]
        if verified:
            self._policy.record_tokens(fmean(verified))
        if _only_decodes(step):
            self._policy.record_time(self._last_output - since, drafted=bool(verified))
        return super().update_from_output(step, output)


class AsyncDraftingScheduler(DraftingScheduler, AsyncScheduler):
    pass


def scheduler_for(vllm_config: Any, **options: Any) -> Scheduler:
    """Stands in for a class, since vLLM decides on async scheduling after it takes the name."""
    is_async = vllm_config.scheduler_config.async_scheduling
    return (AsyncDraftingScheduler if is_async else DraftingScheduler)(vllm_config, **options)
