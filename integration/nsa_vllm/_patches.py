"""All that nsa_rocm patches in vLLM, and why. Every process imports this, so it is light.

`ENTRIES` are in every server, and only ask whether this backend was chosen. If it was, each
process puts in place the rows of `PATCHES` that its settings need, or stops.
"""

from collections.abc import Collection
from enum import Flag, auto

from nsa_backend._patching import Patch

from ._names import VLLM


class Process(Flag):
    FRONTEND = auto()  # the API server, or the program that made an `LLM`
    CORE = auto()  # the scheduler's
    WORKER = auto()


ENTRIES = {
    Process.FRONTEND: Patch(
        "vllm.engine.arg_utils:EngineArgs.create_engine_config",
        "nsa_vllm._entries:enter_frontend",
        "check its settings, and patch the frontend",
    ),
    Process.CORE: Patch(
        "vllm.v1.engine.core:EngineCore._initialize_kv_caches",
        "nsa_vllm._entries:enter_core",
        "patch the engine's core",
    ),
    Process.WORKER: Patch(
        "vllm.v1.worker.worker_base:WorkerBase.__init__",
        "nsa_vllm._entries:enter_worker",
        "patch each worker, even one that has no layer of this backend",
    ),
}

_ROUTES = (
    "openai.completion.protocol:CompletionRequest",
    "openai.chat_completion.protocol:ChatCompletionRequest",
    "speech_to_text.transcription.protocol:TranscriptionRequest",
    "speech_to_text.translation.protocol:TranslationRequest",
)
_CONNECTORS = "vllm.distributed.kv_transfer.kv_connector"
_KIMI = "vllm.models.kimi_k3"
_LAYERS = "vllm.model_executor.layers"

# By the feature that needs them, as `_entries` names it, and the processes that do.
PATCHES: dict[tuple[str, Process], list[Patch]] = {
    ("always", Process.FRONTEND): [
        Patch(
            "vllm.engine.arg_utils:EngineArgs.create_speculative_config",
            "nsa_vllm._lossless.config:create_speculative_config",
            'set up speculation for "lossless", and for nothing else',
        ),
        Patch(
            "vllm.sampling_params:SamplingParams._verify_args",
            "nsa_vllm._exact_requests:verify_option",
            "refuse a bad nsa_rocm_exact before a stream begins",
        ),
        Patch(
            "vllm.v1.engine.input_processor:InputProcessor.process_inputs",
            "nsa_vllm._exact_requests:check_request",
            "give a 400 to a request for exact attention that the checkpoint cannot serve",
        ),
        *(
            Patch(
                f"vllm.entrypoints.{route}.to_beam_search_params",
                "nsa_vllm._exact_requests:keep_option_in_beam_search",
                "keep nsa_rocm_exact in a beam search",
            )
            for route in _ROUTES
        ),
        Patch(
            "vllm.sampling_params:BeamSearchParams.configure_logprobs",
            "nsa_vllm._exact_requests:give_option_to_beams",
            "pass nsa_rocm_exact to each step of a beam search",
        ),
    ],
    ("always", Process.CORE): [
        Patch(
            "vllm.v1.engine.core:EngineCore.preprocess_add_request",
            "nsa_vllm._exact_requests:salt",
            "keep exact requests from the prefixes that sparse attention computed",
        ),
    ],
    ("approximation", Process.WORKER): [
        Patch(
            "vllm.v1.worker.gpu.model_runner:GPUModelRunner.add_requests",
            "nsa_vllm._exact_requests:EXACT_ROWS.add_requests",
            "learn which requests must be exact",
        ),
        Patch(
            "vllm.v1.worker.gpu.model_runner:GPUModelRunner.prepare_attn",
            "nsa_vllm._exact_requests:EXACT_ROWS.prepare_attn",
            "find the exact requests in each batch",
        ),
    ],
    ("selection", Process.FRONTEND): [
        Patch(
            "vllm.v1.engine.async_llm:AsyncLLM.__init__",
            "nsa_vllm._metrics:start_engine",
            "add its series to /metrics",
        ),
        Patch(
            "vllm.v1.engine.async_llm:AsyncLLM._add_request",
            "nsa_vllm._metrics:add_request",
            "read the workers' counters while requests run",
        ),
    ],
    ("lossless", Process.FRONTEND | Process.CORE | Process.WORKER): [
        Patch(
            "vllm.config:VllmConfig.get_decode_cudagraph_query_lens",
            "nsa_vllm._lossless.config:query_lens",
            "give CUDA graphs to the steps that have no drafts",
        ),
    ],
    ("head", Process.WORKER): [
        Patch(
            "vllm.v1.worker.gpu.spec_decode.speculator:DraftModelSpeculator.load_model",
            "nsa_vllm._lossless.head:load_head",
            "check that a layer of the draft head selects",
        ),
        Patch(
            "vllm.v1.worker.gpu.model_runner:GPUModelRunner.get_kv_cache_layer_configs",
            "nsa_vllm._lossless.head:drop_unused_summaries",
            "keep summaries in the draft head's pages alone",
        ),
    ],
    ("mla", Process.WORKER): [
        Patch(
            "vllm.v1.attention.selector:_cached_get_attn_backend",
            "nsa_vllm._latent.backend:choose_backend",
            "give latent attention its own class of backend, under the same name",
        ),
        Patch(
            f"{_LAYERS}.attention.mla_attention:get_mla_prefill_backend",
            "nsa_vllm._latent.backend:choose_prefill_backend",
            "need no other backend for the prefill of latent attention",
        ),
        Patch(
            "vllm.model_executor.model_loader.utils:_get_model_architecture",
            "nsa_vllm._latent_models:choose_class",
            "serve latent attention through model classes that leave it to the backend",
        ),
    ],
    ("dsa", Process.WORKER): [
        Patch(
            "vllm.model_executor.models.deepseek_v2:SparseAttnIndexer",
            "nsa_vllm._latent.indexer:indexer_class",
            "run DSA's indexer",
            replaces=True,
        ),
    ],
    ("hy4", Process.WORKER): [
        Patch(
            "vllm.models.hy_v4.amd.model:warn_if_aiter_triton_sparse_mla_disabled",
            "nsa_vllm._latent_models:say_nothing",
            "leave out a warning about a kernel of AITER's that does not run",
        ),
        Patch(
            "vllm.models.hy_v4.nvidia.attention:SparseAttnIndexer",  # which ROCm's class shares
            "nsa_vllm._latent.indexer:indexer_class",
            "run Hy4's indexer",
            replaces=True,
        ),
    ],
    ("kimi_linear", Process.WORKER): [
        Patch(
            f"{_KIMI}.amd.mla:KimiK3MultiHeadLatentAttentionWrapper._fused_qk_prep_supported",
            "nsa_vllm._latent_models:never_fused",
            "keep AITER's fused decode from Kimi Linear's latent attention",
        ),
        Patch(
            f"{_KIMI}.amd.linear:KimiMoE.process_weights_after_loading",
            "nsa_vllm._latent_models:only_on_rocm",
            "load ROCm's class of Kimi Linear on other platforms too",
        ),
    ],
    ("nixl", Process.CORE | Process.WORKER): [
        Patch(
            f"{_CONNECTORS}.v1.nixl.base_worker:compute_nixl_compatibility_hash",
            "nsa_vllm._connectors:label_nixl_hash",
            "fail the handshake with a server whose pages differ",
        ),
    ],
    ("offload", Process.CORE | Process.WORKER): [
        Patch(
            f"{_CONNECTORS}.v1.offloading_connector:build_offloading_config",
            "nsa_vllm._connectors:label_offload",
            "keep offloaded pages from a server of other settings",
        ),
    ],
    ("mori", Process.CORE | Process.WORKER): [
        Patch(
            f"{_CONNECTORS}.v1.moriio.moriio_connector:MoRIIOConnectorWorker.register_kv_caches",
            "nsa_vllm._connectors:label_mori_worker",
            "tell a peer what this server's pages hold",
        ),
        Patch(
            f"{_CONNECTORS}.v1.moriio.moriio_connector:MoRIIOAgentMetadata",
            "nsa_vllm._connectors:checking_mori_label",
            "fail the handshake with a server whose pages differ",
            replaces=True,
        ),
    ],
}

# The CPU platform's, whichever backend it serves.
FOR_THE_CPU = [
    Patch(
        "vllm.v1.sample.ops.topk_topp_sampler:HAS_TRITON",
        "nsa_vllm._host.sampling:turned_off",
        "avoid a kernel that Triton's interpreter cannot run",
        replaces=True,
    ),
    Patch(
        "vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils:tldevice",
        "nsa_vllm._host.sampling:interpretable_math",
        "avoid a function that Triton's interpreter lacks",
        replaces=True,
    ),
    Patch(
        "vllm.v1.worker.gpu.sample.gumbel:_gumbel_sample_kernel",
        "nsa_vllm._host.sampling:sample_in_one_tile",
        "sample quickly in Triton's interpreter",
        replaces=True,
    ),
    Patch(
        "vllm.v1.worker.gpu.sample.logprob:_topk_log_softmax_kernel",
        "nsa_vllm._host.sampling:OneTile",
        "compute logprobs quickly in Triton's interpreter",
        replaces=True,
    ),
    Patch(
        "vllm.model_executor.models.deepseek_v2:per_token_group_quant_fp8",
        "nsa_vllm._host.quantisation:round_groups_to_fp8",
        "round the queries of DSA's indexer in PyTorch",
    ),
    Patch(
        f"{_LAYERS}.fused_moe.router.router_factory:current_platform",
        "nsa_vllm._host.experts:as_vllms_cpu",
        "route tokens to experts in PyTorch",
        replaces=True,
    ),
    Patch(
        f"{_LAYERS}.fused_moe.config:current_platform",
        "nsa_vllm._host.experts:as_a_gpu",
        "allow experts that have no gate",
        replaces=True,
    ),
    *(
        Patch(
            f"{_LAYERS}.mamba.{layer}:causal_conv1d_fn",
            "nsa_vllm._host.state_space:convolution_in_pytorch",
            "convolve prompts in PyTorch",
            replaces=True,
        )
        for layer in ("gdn.qwen_gdn_linear_attn", "mamba_mixer2")
    ),
    *(
        Patch(
            f"{_LAYERS}.mamba.gdn.qwen_gdn_linear_attn:{theirs}",
            f"nsa_vllm._host.state_space:{ours}",
            "run gated DeltaNet's prefill in PyTorch",
        )
        for theirs, ours in (
            ("gather_initial_states", "gather_states"),
            ("fla_chunk_gated_delta_rule", "gated_delta_rule"),
            ("scatter_states", "scatter_states"),
        )
    ),
    Patch(
        "vllm.third_party.flash_linear_attention.ops.fused_recurrent:exp",
        "nsa_vllm._host.state_space:interpretable_exp",
        "run gated DeltaNet's decode in Triton's interpreter",
    ),
    Patch(
        f"{_LAYERS}.mamba.ops.ssd_combined:_mamba_chunk_scan_combined_fwd",
        "nsa_vllm._host.state_space:mamba2_scan",
        "run Mamba 2's prefill in PyTorch",
    ),
    Patch(
        "vllm.v1.worker.mamba_utils:MambaSpecDecodeGPUContext.compute_aligned_state_indices",
        "nsa_vllm._host.state_space:find_states",
        "cache a hybrid's prefixes with no GPU",
    ),
]

_KDA = f"{_LAYERS}.mamba.gdn.kimi_gdn_linear_attn"
_KDA_OPS = f"{_KIMI}.amd.ops.third_party.kda"
_FOR_KDA = [
    *(
        Patch(
            f"{_KDA}:{theirs}",
            f"nsa_vllm._host.state_space:{ours}",
            reason,
            replaces=True,
        )
        for theirs, ours, reason in (
            ("current_platform", "as_rocm", "run the kernels for KDA that ROCm runs"),
            ("causal_conv1d_fn", "convolution_in_pytorch", "convolve prompts in PyTorch"),
        )
    ),
    *(
        Patch(target, f"nsa_vllm._host.state_space:{ours}", "run KDA's prefill in PyTorch")
        for target, ours in (
            (f"{_KDA}:gather_initial_states", "gather_states"),
            (f"{_KDA_OPS}.chunk:chunk_kda_with_fused_gate_fwd", "kimi_delta_rule"),
        )
    ),
    *(
        Patch(
            f"{_KDA_OPS}.fused_recurrent:{name}",
            f"nsa_vllm._host.state_space:interpretable_{name}",
            "run KDA's decode in Triton's interpreter",
        )
        for name in ("exp", "log")
    ),
    Patch(
        f"{_LAYERS}.mamba.ops.scatter_states:scatter_states._dispatch_fn",
        "nsa_vllm._host.state_space:plan_scatter",
        "store KDA's states with no GPU",
    ),
]

# The CPU platform's as it builds a layer of this class. These modules are slow to import.
FOR_LAYERS_ON_THE_CPU = {
    "KimiGatedDeltaNetAttention": _FOR_KDA,
    "HYV4MLAAttention": [
        Patch(
            "vllm.models.hy_v4.nvidia.attention:per_token_group_quant_fp8",
            "nsa_vllm._host.quantisation:round_groups_to_fp8",
            "round the queries of Hy4's indexer in PyTorch",
        ),
    ],
}


def install_patches(process: Process, features: Collection[str]) -> None:
    """Install every patch that this process needs for these features, or stop."""
    VLLM.require_tested_release()
    VLLM.install_patches(ENTRIES.values())
    for (feature, processes), patches in PATCHES.items():
        if feature in features and process in processes:
            VLLM.install_patches(patches)
