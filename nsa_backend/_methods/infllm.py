"""InfLLM-V2, the sparse attention of MiniCPM checkpoints.

A query scores overlapping windows of 32 keys by their means, and attends to the top-k blocks.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self

from nsa_backend._core.arguments import require_count, require_keys, require_tokens
from nsa_backend._core.batch import MAX_CONTEXT
from nsa_backend._core.summary import BLOCK_SIZE
from nsa_kernels.common.block_indices import TopK

from .nsa import Nsa
from .trained import Trained

_ARCHITECTURE = "MiniCPMForCausalLM"
_FIXED = dict(kernel_size=32, kernel_stride=16, block_size=BLOCK_SIZE, use_nope=False)
_OTHER_KINDS = {"step5": "Step-5's sparse attention, in which a learned indexer selects"}


@dataclass(frozen=True)
class InfLLMConfig:
    """InfLLM-V2 with blocks of 64, scored by windows of 32 keys at a stride of 16.

    The names are those of a MiniCPM checkpoint's `sparse_config`.

    Attributes:
        topk: The blocks that a query selects, less `window_size // 64`.
        init_blocks: The first blocks, which are forced.
        window_size: The query's own block is forced, with this many tokens before it.
        dense_len: A query with a shorter context than this attends to all of it.
    """

    topk: int = 64
    init_blocks: int = 1
    window_size: int = 2048
    dense_len: int = 8192

    def __post_init__(self) -> None:
        require_count("init_blocks", self.init_blocks, 0)
        require_count("topk", self.topk, self.init_blocks + 1)
        require_tokens("window_size", self.window_size, BLOCK_SIZE)
        require_count("dense_len", self.dense_len, -1)
        if self.topk > (most := MAX_CONTEXT // BLOCK_SIZE):
            raise ValueError(f"topk must be at most {most}, the longest context, not {self.topk}")
        if self.window_size % BLOCK_SIZE:
            raise ValueError(f"window_size must be a multiple of 64, not {self.window_size}")

    @cached_property
    def _rule(self) -> TopK:
        count = self.topk + self.window_size // BLOCK_SIZE
        selects_from = max(self.dense_len, count * BLOCK_SIZE + 1)
        sink_blocks, local = self.init_blocks, self.window_size + 1
        return TopK(BLOCK_SIZE, count, sink_blocks, local, selects_from)


class InfLLM(Trained[InfLLMConfig], config=InfLLMConfig):
    name = "infllm"
    quarters = True

    @classmethod
    def recognises(cls, checkpoint: Any) -> bool:
        """Any `sparse_config` counts, so that `from_checkpoint` can refuse the other kinds."""
        section = getattr(checkpoint, "sparse_config", None)
        if getattr(checkpoint, "model_type", None) == "step5" and isinstance(section, Mapping):
            return section.get("enabled") is not False
        return bool(section) and not Nsa.recognises(checkpoint)

    @classmethod
    def from_checkpoint(cls, checkpoint: Any, settings: Mapping[str, Any]) -> Self:
        _check_family(checkpoint)
        try:
            return cls(_read_config(checkpoint))
        except ValueError as error:
            raise ValueError(
                f"nsa_rocm cannot run this checkpoint's sparse_config: {error}. "
                'Set "sparse": "off" to run it dense.'
            ) from None

    def describe(self) -> str:
        rule = self.config._rule
        return (
            f"InfLLM-V2 as trained: {rule.topk} blocks of {rule.block} at contexts of "
            f"{rule.selects_from} tokens or more"
        )


def _check_family(checkpoint: Any) -> None:
    """Other families of model use the key `sparse_config` too, for other kinds of attention."""
    model_type = getattr(checkpoint, "model_type", None) or ""
    names = [*(getattr(checkpoint, "architectures", None) or []), model_type]
    if any(name.lower().startswith("minicpm") for name in names):
        return
    kind = _OTHER_KINDS.get(model_type, "the sparse attention of its sparse_config")
    raise ValueError(
        f"{names[0] or 'this model'} was trained with {kind}, which nsa_rocm does not implement: "
        "leave out --attention-backend"
    )


def _read_config(checkpoint: Any) -> InfLLMConfig:
    given, names = checkpoint.sparse_config, [key.name for key in fields(InfLLMConfig)]
    if (architectures := checkpoint.architectures) != [_ARCHITECTURE]:
        raise ValueError(f"InfLLM-V2 is for {_ARCHITECTURE}, not {architectures}")
    if not isinstance(given, Mapping):
        raise ValueError(f"expected an object, not {given!r}")
    require_keys(given, [*names, *_FIXED])
    for name, value in _FIXED.items():
        if given.get(name, value) != value:
            raise ValueError(f"{name} must be {value}, not {given[name]!r}")
    return InfLLMConfig(**{name: given[name] for name in names if name in given})
