"""`attn_implementation="nsa_rocm"` for transformers. `register` is the only public name."""

from ._register import register

__all__ = ["register"]
