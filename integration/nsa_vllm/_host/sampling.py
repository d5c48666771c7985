"""Makes vLLM's sampling kernels usable in Triton's interpreter, which pays for each tile."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl


class OneTile:
    """Launches a kernel with the whole vocabulary as one tile."""

    def __init__(self, kernel: Any, prepare: Callable[..., None] | None = None):
        self._kernel, self._prepare = kernel, prepare
        self._vocabulary_at = kernel.arg_names.index("vocab_size")

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        def launch(*args: Any, **options: Any) -> None:
            if self._prepare is not None:
                self._prepare(*args)
            tile = triton.next_power_of_2(args[self._vocabulary_at])
            self._kernel[grid[:1]](*args, **options | {"BLOCK_SIZE": tile})

        return launch


def _rule_out_other_tiles(winners: torch.Tensor, _: int, scores: torch.Tensor, *rest: Any) -> None:
    """The sampler goes on to compare the winners of all the tiles that it expects."""
    winners.zero_()
    scores.fill_(-torch.inf)


def sample_in_one_tile(kernel: Any) -> OneTile:
    return OneTile(kernel, _rule_out_other_tiles)


def turned_off(_: bool) -> bool:
    return False


def interpretable_math(_: object) -> SimpleNamespace:
    return SimpleNamespace(log1p=lambda x: tl.log(x + 1))
