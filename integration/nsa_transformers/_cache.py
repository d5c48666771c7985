"""A layer of transformers' cache that keeps its keys and values in pages, without padding."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer

from nsa_backend import PagedKVCache, SparseConfig, write_kv
from nsa_backend._serving import BLOCK_SIZE

from ._refusals import StandIn
from ._step import Step

_GROWTH = 1.25  # so that a token is copied four times on average, however long the text gets


@dataclass
class Update:
    """New keys and values [batch, kv_heads, tokens, dim], on their way to a layer's pages."""

    layer: "PagedLayer"
    k: torch.Tensor
    v: torch.Tensor


class Cached(StandIn):
    """All the keys, or all the values, of a layer that is in pages."""

    cause = (
        "it reads its cached keys or values outside nsa_rocm's attention, and they are in pages, "
        "so give generate a DynamicCache of your own"
    )

    def __init__(self, architecture: str, shape: tuple[int, ...], like: torch.Tensor) -> None:
        self.architecture, self.shape = architecture, torch.Size(shape)
        self.dtype, self.device = like.dtype, like.device

    def numel(self) -> int:
        return self.shape.numel()


class PagedLayer(DynamicLayer):
    """Each row of the batch owns an equal run of pages.

    Only attention learns which tokens are padding, so it is attention that stores them. What
    `update` returns carries an `Update` there, as the attribute `nsa_rocm_update`.

    Until attention first does so, this is transformers' own layer. It stays so in a model that
    changes what it has cached before it attends, as one with latent attention does.
    """

    def __init__(self, architecture: str = "") -> None:
        super().__init__()
        self._architecture = architecture
        self.reset()

    def reset(self) -> None:
        self.pages: PagedKVCache | None = None
        self.keys: Any = None
        self.values: Any = None
        self.block_table = torch.empty(0, 0)
        self._real = torch.empty(0, 0)  # as in `Step`, for the tokens that are stored
        self._length, self.is_initialized = 0, False

    def __getattr__(self, name: str) -> Cached:
        """A new stand-in for `keys` or `values`, once they are in pages."""
        if name not in ("keys", "values") or self.pages is None:
            raise AttributeError(f"PagedLayer has no attribute {name!r}")
        pages = self.pages.k if name == "keys" else self.pages.v
        shape = len(self.block_table), pages.shape[2], self._length, pages.shape[3]
        return Cached(self._architecture, shape, pages)

    @torch.compiler.disable
    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *given: Any, **named: Any
    ) -> tuple[Any, Any]:
        new = key_states, value_states
        if self.pages is None:
            new = super().update(*new, *given, **named)
            keys, values = (x.view_as(x) for x in new)  # a view, so that no cycle holds memory
        else:
            self._length += key_states.shape[2]
            keys, values = self.keys, self.values
        keys.nsa_rocm_update = values.nsa_rocm_update = Update(self, *new)
        return keys, values

    def get_seq_length(self) -> int:
        return super().get_seq_length() if self.pages is None else self._length

    def store(
        self, k: torch.Tensor, v: torch.Tensor, step: Step, sparse: SparseConfig | None
    ) -> None:
        """Write the last tokens of a step, unless a layer that shares this cache has done so."""
        (batch, keys), new = step.real.shape, k.shape[2]
        if self.pages is not None and self._real.shape[1] == keys:
            return
        if self._real.shape[1] + new != keys:
            raise ValueError("the cache missed a step, which must have failed: use a new cache")
        needed = -(-keys // BLOCK_SIZE)
        if self.pages is None:
            sizes = batch, needed, k.shape[1], k.shape[3], v.shape[3]
            self._allocate(*sizes, k.dtype, k.device, sparse)
            self._length = keys
            del self.keys, self.values
        else:
            step.check_continues(self._real)
            if needed > self.block_table.shape[1] or k.dtype != self.pages.dtype:
                self._move(slice(None), int(needed * _GROWTH), k.dtype)
        assert self.pages is not None
        position = step.position[:, -new:].to(k.device)
        slots = (self.block_table[:, :1] * BLOCK_SIZE + position).masked_fill_(position < 0, -1)
        k, v = (x.transpose(1, 2).flatten(0, 1) for x in (k, v))
        write_kv(self.pages, k, v, slots.flatten())
        self._real = step.real

    def _allocate(
        self, batch: int, per_row: int, kv_heads: int, dim: int, v_dim: int, *kind: Any
    ) -> PagedKVCache:
        sizes = batch * per_row, BLOCK_SIZE, kv_heads, dim
        self.pages = PagedKVCache.allocate(*sizes, *kind, v_head_dim=v_dim)
        numbers = torch.arange(batch * per_row, dtype=torch.int32, device=self.pages.device)
        self.block_table = numbers.view(batch, per_row)
        return self.pages

    def _move(
        self,
        rows: torch.Tensor | slice,
        per_row: int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Copy those rows into new pages, `per_row` for each. Autocast can change the dtype."""
        old = self.pages
        assert old is not None
        kept = self.block_table[rows if isinstance(rows, slice) else rows.to(old.device), :per_row]
        sizes = len(kept), per_row or kept.shape[1], old.kv_heads, old.head_dim, old.v_head_dim
        new = self._allocate(*sizes, dtype or old.dtype, old.device, old.sparse)
        for target, source in (new.k, old.k), (new.v, old.v), (new.summaries, old.summaries):
            if target is not None and source is not None:
                target[self.block_table[:, : kept.shape[1]]] = source[kept].to(target.dtype)
        if not isinstance(rows, slice):
            self._real = self._real[rows.to(self._real.device)]

    def crop(self, tokens_to_remove: int) -> None:
        if self.pages is None:
            return super().crop(tokens_to_remove)
        if tokens_to_remove > 0:
            raise ValueError(f"crop takes a negative number of tokens, not {tokens_to_remove}")
        self._length = max(self._length + tokens_to_remove, 0)
        self._real = self._real[:, : self._length]

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        if self.pages is None:
            return super().reorder_cache(beam_idx)
        self._move(beam_idx)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self.pages is None:
            return super().batch_select_indices(indices)
        self._move(torch.as_tensor(indices))

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.pages is None:
            return super().batch_repeat_interleave(repeats)
        self._move(torch.arange(len(self.block_table)).repeat_interleave(repeats))
