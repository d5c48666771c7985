"""A kernel's launch config, and the key that one is looked up by."""

from collections.abc import Callable
from typing import NamedTuple

# How K/V tiles lie in an AMD GPU's LDS, and the switches of Triton's that bring it about.
LDS_LAYOUTS = {
    "swizzled": {"use_async_copy": False, "use_in_thread_transpose": False},
    "rotating": {"use_async_copy": False, "use_in_thread_transpose": True},  # V is transposed first
    "direct": {"use_async_copy": True, "use_in_thread_transpose": False},  # padded where it can be
}


class Shape(NamedTuple):
    """The head sizes and element sizes that a kernel is compiled for."""

    key_dim: int  # padded to a power of two, like value_dim
    value_dim: int
    query_bytes: int  # of one element
    cache_bytes: int

    @property
    def width(self) -> int:
        """The size of a 16-bit head that takes as much room."""
        return max(self.key_dim, self.value_dim) * self.query_bytes // 2


class ConfigKey(NamedTuple):
    """What a launch config is looked up by, on a given GPU."""

    variant: str  # a key of VARIANTS
    shape: Shape
    rows: int = 0  # that the tile must have, or 0 if the config chooses


class KernelConfig(NamedTuple):
    """A launch config. A kernel ignores the sizes that it has no use for."""

    rows: int = 0  # of a tile: one for each query and head
    keys: int = 0  # of a tile; when scoring sketches, the tokens that the tile's sketches cover
    warps: int = 4
    stages: int = 1
    per_unit: int = 0  # programs to aim for on each compute unit, when making KV splits
    peel: bool = False  # whether tiles that need no mask get a loop of their own
    # Each of these is for one vendor's compiler, which chooses for itself if it is 0 or empty.
    max_registers: int = 0  # NVIDIA
    waves: int = 0  # AMD, like the rest: waves per SIMD to leave registers for
    mfma: int = 0  # the rows and columns of a matrix instruction
    kpack: int = 0
    lds: str = ""  # a key of LDS_LAYOUTS

    def __str__(self) -> str:
        words = [f"{self.rows}x{self.keys}"] if self.rows else []
        for name, value in list(self._asdict().items())[2:]:
            if value and (self.rows or name != "stages"):
                words.append(name if value is True else f"{name}={value}")
        return " ".join(words)


class KeyedConfig(KernelConfig):
    """A config for a GPU that is not there, with what takes its launches and tells them apart."""

    key: ConfigKey
    launch: Callable[..., None]
