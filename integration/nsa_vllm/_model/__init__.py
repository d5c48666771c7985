"""flash-linear-attention's `NSAForCausalLM` for vLLM, with no need of that package."""
