"""All that nsa_rocm patches in SGLang, and why. Every process imports this, so it is light.

The patches are for the scheduler's process. Only `SIZES_THE_POOL` is in another backend's server,
where it changes nothing. `_arguments.py` uses a plugin point of SGLang's own.
"""

from nsa_backend._patching import Patch

from ._names import SGLANG

_SCHEDULER = "sglang.srt.managers.scheduler:Scheduler"

SIZES_THE_POOL = Patch(
    "sglang.srt.mem_cache.kv_cache_configurator:KVCacheConfigurator.config_from_budget",
    "nsa_sglang._plugin:size_pool",
    "leave room for summaries beside the pool",
)

# By the feature that needs them.
PATCHES = {
    "always": [
        Patch(
            "sglang.srt.managers.req:Req.__init__",
            "nsa_sglang._exact_requests:EXACT_ROWS.admit",
            "keep exact requests from the prefixes that sparse attention computed",
        ),
        Patch(
            "sglang.srt.model_executor.forward_batch_info:ForwardBatch.init_new",
            "nsa_sglang._batch:mark_rows",
            "learn which requests of a batch are generating, and which must be exact",
        ),
        Patch(
            "sglang.srt.managers.scheduler_components.internal_state:"
            "SchedulerInternalStateController.get_internal_state",
            "nsa_sglang._metrics:PUBLISHER.report_stats",
            "report its counters in /server_info",
        ),
    ],
    "approximation": [
        Patch(
            f"{_SCHEDULER}.handle_generate_request",
            "nsa_sglang._exact_requests:make_scoring_exact",
            "give exact attention to a request that scores its prompt",
        ),
    ],
    "summaries": [
        SIZES_THE_POOL,
        Patch(
            "sglang.srt.mem_cache.l2_transfer:L2TransferEngine.submit_host_to_device",
            "nsa_sglang._arrivals:ARRIVALS.load_from_host",
            "summarise the pages that come from host memory",
        ),
        Patch(
            "sglang.srt.managers.schedule_batch:ScheduleBatch.prepare_for_prebuilt",
            "nsa_sglang._arrivals:ARRIVALS.start_decoding",
            "summarise the pages that come from a prefill server",
        ),
    ],
    "metrics": [
        Patch(
            f"{_SCHEDULER}.process_batch_result",
            "nsa_sglang._metrics:PUBLISHER.after_step",
            "publish its counters between steps",
        ),
        Patch(
            f"{_SCHEDULER}.on_idle",
            "nsa_sglang._metrics:PUBLISHER.publish_after",
            "publish the counters of the last steps",
        ),
    ],
    "n-grams": [
        Patch(
            "sglang.srt.speculative.ngram_worker:NGRAMWorker._prepare_draft_tokens",
            "nsa_sglang._chains:longest_paths",
            "cut each tree of drafts down to a chain",
        ),
    ],
    "draft model": [
        Patch(
            "sglang.srt.speculative.draft_utils:DraftBackendFactory._create_backend",
            "nsa_sglang._drafts:offer_ours",
            "run a draft model on this backend",
        ),
    ],
}


def install_patches(feature: str) -> None:
    """Install every patch that a feature needs, or stop."""
    SGLANG.install_patches(PATCHES[feature])
