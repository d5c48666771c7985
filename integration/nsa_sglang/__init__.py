"""The SGLang adapter. Nothing in it is public.

At start-up, `_plugin` registers `_backend`, which installs the `_patches` that the settings need.
In each step, `_batch` translates SGLang's batch once, and `_backend` then hands each layer's
tensors to the library's `Layer`.
"""
