"""Native Sparse Attention (NSA), as flash-linear-attention trains it.

The output is a gated sum of three branches: attention over each block's mean key and value, over
the top-k blocks by that attention's weights, and over a sliding window.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from nsa_backend._core.arguments import require_block_size, require_tokens
from nsa_kernels.common.block_indices import TopK

from .trained import Trained

_LLAMA_NSA = "llama-nsa"  # its kernels, of fla-org/native-sparse-attention, force one block

# What flash-linear-attention takes a key that an NSA checkpoint's config lacks to mean.
NSA_DEFAULTS: dict[str, Any] = {
    "vocab_size": 32000,
    "hidden_size": 2048,
    "num_hidden_layers": 24,
    "num_heads": 64,
    "num_kv_heads": 4,
    "head_dim": 32,
    "qkv_bias": False,
    "block_size": 64,
    "block_counts": 16,
    "window_size": 512,
    "rope_theta": 10000.0,
    "max_position_embeddings": 2048,
    "hidden_ratio": 4,
    "intermediate_size": None,
    "hidden_act": "swish",
    "norm_eps": 1e-6,
    "attnres_block_size": None,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


@dataclass(frozen=True)
class NSAConfig:
    """Native Sparse Attention, as flash-linear-attention trains it.

    Attributes:
        block_size: The tokens that one compressed key stands for, and that are selected together.
        block_count: The blocks that a query selects, the forced ones included.
        window: The keys of the window branch, the query's own included. With 0 there is no branch.
        force_current_only: Whether only the query's own block is forced, as in older checkpoints.
            Otherwise so are the first block and the one before its own.
    """

    block_size: int = 64
    block_count: int = 16
    window: int = 512
    force_current_only: bool = False

    def __post_init__(self) -> None:
        require_block_size(self.block_size)
        if type(self.block_count) is not int or not 4 <= self.block_count <= 128:
            raise ValueError(f"block_count must be from 4 to 128, not {self.block_count!r}")
        require_tokens("window", self.window, 0)
        if not isinstance(self.force_current_only, bool):
            raise ValueError(f"force_current_only must be a bool, not {self.force_current_only!r}")

    @cached_property
    def _rule(self) -> TopK:
        block, count = self.block_size, self.block_count
        # Unless only the query's own block is forced, so are the first and the one before its own.
        sink_blocks, local = (0, 1) if self.force_current_only else (1, block + 1)
        return TopK(block, count, sink_blocks, local, selects_from=count * block + 1)


class Nsa(Trained[NSAConfig], config=NSAConfig):
    """NSA's three branches, each scaled by its column of `gates` [tokens, heads, 3]."""

    name = "nsa"
    has_dense_form = False
    inputs = ("gates",)
    quarters = False

    @property
    def branch_window(self) -> int:
        return self.config.window

    @classmethod
    def recognises(cls, checkpoint: Any) -> bool:
        return getattr(checkpoint, "model_type", None) in ("nsa", _LLAMA_NSA)

    @classmethod
    def from_checkpoint(cls, checkpoint: Any, settings: Mapping[str, Any]) -> Self:
        sizes = checkpoint.block_size, checkpoint.block_counts, checkpoint.window_size
        only_current = settings.get("force_current_only", checkpoint.model_type == _LLAMA_NSA)
        try:
            return cls(NSAConfig(*sizes, only_current))
        except ValueError as error:
            raise ValueError(
                f"nsa_rocm cannot run NSA with (block_size, block_counts, window_size) {sizes}: "
                f"{error}"
            ) from None

    def describe(self) -> str:
        config = self.config
        forced = "current" if config.force_current_only else "first, previous and current"
        return (
            f"NSA as trained: {config.block_count} blocks of {config.block_size} with the {forced} "
            f"forced, window {config.window}"
        )
