"""A vLLM platform for machines with no GPU: its GPU model runner, on CPU tensors."""
