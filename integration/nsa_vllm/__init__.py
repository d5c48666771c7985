"""The vLLM adapter. Only `stats` is public.

At start-up, `_plugin` registers `_backend`, and `_entries` installs the `_patches` that the
settings need. In each step, `_metadata` translates vLLM's batch once, and `_impl` then hands each
layer's tensors to the library's `Layer`.
"""
