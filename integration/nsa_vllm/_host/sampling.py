"""Makes vLLM's sampling kernels usable in Triton's interpreter, which pays for each tile."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.gpu.sample import gumbel, logprob
from vllm.v1.worker.gpu.spec_decode import rejection_sampler_utils


class _OneTile:
    """Launches a kernel with the whole vocabulary as one tile."""

    def __init__(self, kernel: Any, vocabulary: int, prepare: Callable[..., None] | None = None):
        self._kernel, self._prepare = kernel, prepare
        self._tile = triton.next_power_of_2(vocabulary)

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        def launch(*args: Any, **options: Any) -> None:
            if self._prepare is not None:
                self._prepare(*args)
            self._kernel[grid[:1]](*args, **options | {"BLOCK_SIZE": self._tile})

        return launch


def _rule_out_other_tiles(winners: torch.Tensor, _: int, scores: torch.Tensor, *rest: Any) -> None:
    """The sampler goes on to compare the winners of all the tiles that it expects."""
    winners.zero_()
    scores.fill_(-torch.inf)


def adapt_to_interpreter(vocabulary: int) -> None:
    topk_topp_sampler.HAS_TRITON = False  # its kernel does not run there
    rejection_sampler_utils.tldevice = SimpleNamespace(log1p=lambda x: tl.log(x + 1))  # nor this
    gumbel._gumbel_sample_kernel = _OneTile(
        gumbel._gumbel_sample_kernel, vocabulary, _rule_out_other_tiles
    )
    logprob._topk_log_softmax_kernel = _OneTile(logprob._topk_log_softmax_kernel, vocabulary)
