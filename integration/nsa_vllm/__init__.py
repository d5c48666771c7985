"""The vLLM adapter. vLLM reaches it through entry points. Only `stats` is public."""
