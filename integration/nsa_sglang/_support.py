"""What the backend refuses at start-up, each with what to do instead."""

from typing import Any

from sglang.srt.arg_groups.model_override_base import attention_backends_of
from sglang.srt.environ import envs
from sglang.srt.layers.attention.qsa.config import is_qwen_qsa
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind

from nsa_backend._serving import (
    SETTINGS_VARIABLE,
    USE_ANOTHER,
    ServerConfig,
    check_max_length,
    refuse_options,
    trained_with,
)

from ._chains import check_speculation
from ._names import BACKEND_NAME, SGLANG

CACHE_DTYPES = "auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2"

_GO_EXACT = f'set "sparse": "off" in {SETTINGS_VARIABLE}'
_NEEDED = {
    "sglang.srt.layers.attention.base_attn_backend": [
        "AttentionBackend.init_forward_metadata_in_graph",
        "AttentionBackend.init_forward_metadata_out_graph",
        "AttentionBackend.requires_eager_metadata",
    ],
    "sglang.srt.mem_cache.kv.alloc.runner_ids": ["RunnerIds.ids_in"],
    "sglang.srt.mem_cache.kv.router": ["KVLayerRouter.read"],
    "sglang.srt.model_executor.forward_batch_info": ["ForwardBatch.mixed_prefill_reqs"],
}

# By the name of the argument that turns each on.
_NEVER = {
    "speculative_adaptive": "it swaps a draft's backends while serving",
    "enable_multi_layer_eagle": "its drafts rewrite earlier tokens",
    "speculative_draft_window_size": "a draft attends to all of its context",
    "dllm_algorithm": "diffusion models attend both ways",
    "training_free_loop": "it rewrites keys behind the backend",
    "enable_unified_memory": "it moves pages behind the backend",
    "enable_hisparse": "it keeps keys on the host",
    "enable_kv_cache_sharding": "it needs all of a request's keys on one GPU",
    "enable_prefill_cp": "it needs all of a request's keys on one GPU",
    "enable_two_batch_overlap": "it plans one batch at a time",
    "cuda_graph_persistence": "its buffers are not saved with the graphs",
    "enable_amd_monokernel": "that kernel has an attention of its own",
    "enable_nvidia_megakernel": "that kernel has an attention of its own",
}
_ONLY_ONE = "dcp_size", "attn_cp_size", "attn_dp_size"
_CACHE_TIERS = (
    "enable_lmcache",
    "enable_flexkv",
    "enable_unified_cache_external_linker",
    "radix_cache_backend",
)


def check_sglang() -> None:
    SGLANG.require_tested_release()
    SGLANG.require_names(_NEEDED)


def server_config(model: Any) -> ServerConfig:
    """The settings in the environment, for the checkpoint of SGLang's `ModelConfig`."""
    if (config := ServerConfig.from_environment()).drafts:
        raise ValueError('"sparse": "lossless" needs vLLM: in SGLang, set "decode", "all" or "off"')
    # SGLang's models apply a window only to the layers that the config says have one.
    checkpoint = model.hf_text_config
    window = model.sliding_window_size if getattr(checkpoint, "layer_types", None) else None
    return config.for_model(checkpoint, model.context_len, window, pools=not model.is_generation)


def check_server(arguments: Any, model: Any) -> None:
    """Refuse what the resolved arguments and the `ModelConfig` show, before any weights load."""
    _check_model(model)
    check_max_length(model.context_len, "--context-length")
    check_flags(arguments)  # again, as a model can turn some on
    if BACKEND_NAME not in (backends := attention_backends_of(arguments)):
        raise ValueError(f"SGLang runs this model on {backends[0]}: leave out --attention-backend")
    if arguments.cuda_graph_config.prefill.backend == "full":
        raise ValueError("nsa_rocm needs --cuda-graph-backend-prefill breakable or disabled")
    if (config := server_config(model)).trained:
        window = getattr(model.hf_text_config, "sliding_window", None)
        config.method.check_model(model.get_total_num_kv_heads(), arguments.tp_size, window)
    if config.method.summary is None:
        return
    _check_summaries_stay_current(arguments)
    _check_shared_keys(arguments, config)
    try:
        config.method.summary.check_shape(arguments.page_size, (model.head_dim, model.v_head_dim))
    except ValueError as error:
        raise ValueError(
            f"{error}. Give --page-size 64, with --disable-radix-cache if a hybrid model needs "
            f"that, or {_GO_EXACT}."
        ) from None


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _check_model(model: Any) -> None:
    if model.attention_arch.name == "MLA":
        raise ValueError(
            "nsa_rocm serves DeepSeek-style MLA in vLLM alone. The backend that SGLang used to "
            "call nsa is now dsa. "
            "Leave out --attention-backend."
        )
    if (kind := trained_with(model.hf_text_config)) is not None and kind.inputs:
        name = kind.name.upper()  # none of SGLang's models passes the backend such inputs
        raise ValueError(f"SGLang has no model for {name} checkpoints: serve this one with vLLM")
    if is_qwen_qsa(model.hf_config):
        raise ValueError("SGLang runs QSA on a backend of its own: leave out --attention-backend")
    both_ways = getattr(model.hf_text_config, "use_bidirectional_attention", None) == "vision"
    if model.is_multimodal and (both_ways or model.hf_config.model_type == "gemma3"):
        raise ValueError(
            "this model's image tokens attend both ways, and SGLang tells only its own backends "
            f"which they are: add --disable-multimodal, or {USE_ANOTHER}"
        )
    refuse_options({"attention_chunk_size": model.attention_chunk_size})


def check_flags(arguments: Any) -> None:
    """Refuse the features that no model or setting makes possible."""
    for name, reason in _NEVER.items():
        if getattr(arguments, name):
            raise ValueError(
                f"nsa_rocm does not support {_flag(name)}, as {reason}: leave it out, or "
                f"{USE_ANOTHER}"
            )
    check_speculation(arguments)
    for name in _ONLY_ONE:
        if (getattr(arguments, name) or 1) > 1:
            raise ValueError(f"nsa_rocm needs {_flag(name)} 1: use tensor parallelism instead")
    if arguments.kv_cache_dtype not in CACHE_DTYPES:
        raise ValueError(f"nsa_rocm needs a --kv-cache-dtype among {', '.join(CACHE_DTYPES)}")


def _check_summaries_stay_current(arguments: Any) -> None:
    """Refuse whatever would fill a page unseen by this backend, which must summarise it."""
    writers = [_flag(name) for name in _CACHE_TIERS if getattr(arguments, name)]
    writers += [
        f"the {name} backend" for name in attention_backends_of(arguments) if name != BACKEND_NAME
    ]
    if writers:
        raise ValueError(
            f"selection keeps summaries beside the pool, and {writers[0]} would fill pages and "
            f"leave theirs stale: do without it, or {_GO_EXACT}"
        )
    if envs.SGLANG_ENABLE_POST_CAPTURE_KV_SIZING.get():
        raise ValueError(
            "selection needs the pool's size before graphs are captured: unset "
            f"SGLANG_ENABLE_POST_CAPTURE_KV_SIZING, or {_GO_EXACT}"
        )


def _check_shared_keys(arguments: Any, config: ServerConfig) -> None:
    """Refuse to pass approximate keys to other servers, since SGLang sends no settings along."""
    if arguments.hicache_storage_backend:
        raise ValueError(
            "--hicache-storage-backend would keep keys that selection computed, for servers with "
            f"other settings to read: keep the hierarchical cache in host memory, or {_GO_EXACT}"
        )
    if arguments.disaggregation_mode != "null" and (config.trained or config.mode == "all"):
        raise ValueError(
            "a decode server cannot check how its prefill server selected, so with "
            '--disaggregation-mode prompts must be exact: set "sparse": "decode" for a dense '
            f"checkpoint, or {_GO_EXACT}"
        )


def check_layer(layer: Any, sub_pool: str) -> None:
    """Refuse the options of a `RadixAttention` that would change its result."""
    forgets = sub_pool != IdSpaceKind.FULL  # SGLang frees the keys that a window has passed
    cap = layer.logit_capping_method
    used = {
        "cross attention": layer.is_cross_attention,
        "attention to later tokens": layer.attn_type.name != "DECODER",
        f"a {cap} cap": layer.logit_cap and cap != "tanh",
        "a window that its layers do not state": forgets and layer.sliding_window_size <= 0,
        "xai_temperature_len": layer.xai_temperature_len > 0,
        "window_anchor_at_start": layer.window_anchor_at_start,
        "out_dtype": layer.out_dtype,
    }
    refuse_options({name: value or None for name, value in used.items()})
