"""`NSAForCausalLM` and `LlamaNSAForCausalLM` for vLLM, with no need of their authors' code."""
