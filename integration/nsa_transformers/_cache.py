"""A layer of transformers' cache that keeps its keys and values in pages, without padding."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer

from nsa_backend import PagedKVCache, SparseConfig, write_kv
from nsa_backend._serving import BLOCK_SIZE

from ._step import Step

_GROWTH = 1.25  # so that a token is copied four times on average, however long the text gets


@dataclass
class Update:
    """New keys and values [batch, kv_heads, tokens, dim], on their way to a layer's pages."""

    layer: "PagedLayer"
    k: torch.Tensor
    v: torch.Tensor


class PagedLayer(DynamicLayer):
    """Each row of the batch owns an equal run of pages.

    Only attention learns which tokens are padding. So `update` stores nothing, and returns
    stand-ins that carry an `Update` there. They have heads of size 0, so no other code can take
    them for the keys and values.
    """

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self.pages: PagedKVCache | None = None
        self.block_table = torch.empty(0, 0)
        self._real = torch.empty(0, 0)  # as in `Step`, for the tokens that are stored
        self._length, self.is_initialized = 0, False

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """The pages are made at the first write."""

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self._length, self.is_initialized = self._length + key_states.shape[2], True
        stand_in: Any = key_states.new_empty(*key_states.shape[:2], self._length, 0)
        stand_in.nsa_rocm_update = Update(self, key_states, value_states)
        return stand_in, stand_in

    def get_seq_length(self) -> int:
        return self._length

    def store(
        self, k: torch.Tensor, v: torch.Tensor, step: Step, sparse: SparseConfig | None
    ) -> PagedKVCache:
        """Write the last tokens of a step, unless a layer that shares this cache has done so."""
        (batch, keys), new = step.real.shape, k.shape[2]
        if self.pages is not None and self._real.shape[1] == keys:
            return self.pages
        if self._real.shape[1] + new != keys:
            raise ValueError("the cache missed a step, which must have failed: use a new cache")
        needed = -(-keys // BLOCK_SIZE)
        if self.pages is None:
            sizes = batch, needed, k.shape[1], k.shape[3], v.shape[3]
            self._allocate(*sizes, k.dtype, k.device, sparse)
        else:
            step.check_continues(self._real)
            if needed > self.block_table.shape[1]:
                self._move(slice(None), int(needed * _GROWTH))
        assert self.pages is not None
        position = step.position[:, -new:].to(k.device)
        slots = (self.block_table[:, :1] * BLOCK_SIZE + position).masked_fill_(position < 0, -1)
        k, v = (x.transpose(1, 2).flatten(0, 1) for x in (k, v))
        write_kv(self.pages, k, v, slots.flatten())
        self._real = step.real
        return self.pages

    def _allocate(
        self, batch: int, per_row: int, kv_heads: int, dim: int, v_dim: int, *kind: Any
    ) -> PagedKVCache:
        sizes = batch * per_row, BLOCK_SIZE, kv_heads, dim
        self.pages = PagedKVCache.allocate(*sizes, *kind, v_head_dim=v_dim)
        numbers = torch.arange(batch * per_row, dtype=torch.int32, device=self.pages.device)
        self.block_table = numbers.view(batch, per_row)
        return self.pages

    def _move(self, rows: torch.Tensor | slice, per_row: int | None = None) -> None:
        """Copy those rows into new pages, `per_row` for each."""
        if (old := self.pages) is None:
            return
        kept = self.block_table[rows if isinstance(rows, slice) else rows.to(old.device)]
        sizes = len(kept), per_row or kept.shape[1], old.kv_heads, old.head_dim, old.v_head_dim
        new = self._allocate(*sizes, old.dtype, old.device, old.sparse)
        for target, source in (new.k, old.k), (new.v, old.v), (new.summaries, old.summaries):
            if target is not None and source is not None:
                target[self.block_table[:, : kept.shape[1]]] = source[kept]
        if not isinstance(rows, slice):
            self._real = self._real[rows.to(self._real.device)]

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"crop takes a negative number of tokens, not {tokens_to_remove}")
        self._length = max(self._length + tokens_to_remove, 0)
        self._real = self._real[:, : self._length]

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self._move(beam_idx)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self._move(torch.as_tensor(indices))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._move(torch.arange(len(self.block_table)).repeat_interleave(repeats))
