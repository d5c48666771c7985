"""The lossless mode: the model drafts with sparse attention, and vLLM verifies with exact."""
