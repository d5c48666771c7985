"""The names in vLLM that the adapter relies on and does not patch. Start-up checks each."""

NEEDED = {
    "vllm.config": ["get_current_vllm_config_or_none"],
    "vllm.config.model_arch": ["ModelArchitectureConfig.per_layer_overrides"],
    "vllm.v1.attention.backend": [
        "AttentionBackend.customize_spec",
        "AttentionBackend.forward_includes_kv_cache_update",
        "AttentionBackend.supported_kv_cache_layouts",
        "CommonAttentionMetadata.is_prefilling",
        "CommonAttentionMetadata.req_idx",
        "max_decode_query_len",
    ],
    "vllm.v1.attention.backends.utils": ["fill_mm_prefix_query_ranges"],
    "vllm.v1.kv_cache_interface": ["AttentionSpec.state_content_bytes", "KVCacheLayout.LBHNC"],
}
NEEDED_FOR_LOSSLESS = {
    "vllm.config": ["VllmConfig.get_draft_decode_cudagraph_request_sizes"],
    "vllm.lora.model_manager": ["LoRAModelManager.set_adapter_mapping"],
    "vllm.v1.core.sched.output": ["SchedulerOutput.num_spec_tokens_to_schedule"],
    "vllm.v1.core.sched.scheduler": ["Scheduler._update_after_schedule"],
    "vllm.v1.worker.gpu.mm.rope": ["RopeState.get_positions"],
    "vllm.v1.worker.gpu.model_states.interface": ["ModelState.dummy_inputs_embeds"],
    "vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils": ["rejection_sample"],
    "vllm.v1.worker.gpu.spec_decode.speculator": [
        f"DraftModelSpeculator.{name}"
        for name in (
            "_build_uniform_attn_metadata",
            "_copy_request_inputs",
            "_map_kernel_block_tables",
            "add_request",
            "compute_draft_logits",
            "prepare_propose",
        )
    ],
}
