"""The benchmark's rows, and the random data for one."""

import itertools
import math
from dataclasses import dataclass

import torch

from nsa_kernels.configs import gpu_of

from .._config import SparseConfig

K = 1024


@dataclass(frozen=True)
class Case:
    name: str
    lengths: tuple[tuple[int, int], ...]  # (queries, context) of each request
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    sparse: SparseConfig | None = None  # ours alone: peers always attend to everything
    window: int | None = None
    fp8: bool = False  # ours alone: peers keep the 16-bit cache

    @property
    def max_query_len(self) -> int:
        return max(queries for queries, _ in self.lengths)

    @property
    def max_seq_len(self) -> int:
        return max(context for _, context in self.lengths)

    @property
    def operations(self) -> int:
        """Multiplications and additions of exact causal attention."""
        seen = (key + 1 for n, context in self.lengths for key in range(context - n, context))
        pairs = sum(min(keys, self.window or keys) for keys in seen)
        return 4 * pairs * self.heads * self.head_dim


def _decode(requests: int, context: int) -> tuple[tuple[int, int], ...]:
    return ((1, context),) * requests


_SPARSE = SparseConfig(budget=4096, exact_below=0)

CASES = (
    Case("prefill 8k", ((8 * K, 8 * K),)),
    Case("prefill 2k over 30k", ((2 * K, 32 * K),)),
    Case("prefill 8k, 16/8 heads of 256", ((8 * K, 8 * K),), heads=16, head_dim=256),
    Case("prefill 16k, window 4k", ((16 * K, 16 * K),), window=4 * K),
    Case("decode 1 x 8k", _decode(1, 8 * K)),
    Case("decode 1 x 128k", _decode(1, 128 * K)),
    Case("decode 8 x 64k", _decode(8, 64 * K)),
    Case("decode 64 x 4k", _decode(64, 4 * K)),
    Case("decode 128k among 63 x 1k", _decode(31, K) + _decode(1, 128 * K) + _decode(32, K)),
    Case("decode 16 x 8196, 32/32 heads", _decode(16, 8196), kv_heads=32),
    Case("decode 8 x 64k, our cache in fp8", _decode(8, 64 * K), fp8=True),
    Case("verify 8 x 64k, 4 tokens", ((4, 64 * K),) * 8),
    Case("sparse 1 x 128k", _decode(1, 128 * K), sparse=_SPARSE),
    Case("sparse 8 x 64k", _decode(8, 64 * K), sparse=_SPARSE),
    Case("sparse 16 x 128k", _decode(16, 128 * K), sparse=_SPARSE),
)


class Problem:
    """A case's tensors: normal random numbers, in shuffled pages, in vLLM's default layout."""

    def __init__(
        self, case: Case, page_size: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.case, self.page_size = case, page_size
        random = torch.Generator(device).manual_seed(0)
        counts = [math.ceil(context / page_size) for _, context in case.lengths]
        pages = torch.randperm(sum(counts), generator=random, device=device, dtype=torch.int32)
        self.block_table = torch.nn.utils.rnn.pad_sequence(list(pages.split(counts)), True)
        starts = [0, *itertools.accumulate(queries for queries, _ in case.lengths)]
        self.query_start = pages.new_tensor(starts)
        self.seq_lens = pages.new_tensor([context for _, context in case.lengths])

        def draw(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=random, dtype=dtype, device=device)

        self.q = draw(starts[-1], case.heads, case.head_dim)
        pool = draw(len(pages), page_size, case.kv_heads, 2 * case.head_dim)
        if case.fp8:  # numbers that every cache holds exactly, so one reference serves all
            pool = pool.to(gpu_of(device).fp8_dtypes[0]).to(dtype)
        self.k, self.v = pool.split(case.head_dim, dim=-1)  # [pages, page_size, kv_heads, head_dim]

    def slots(self, request: int, positions: torch.Tensor) -> torch.Tensor:
        pages = self.block_table[request, positions // self.page_size].long()
        return pages * self.page_size + positions % self.page_size
