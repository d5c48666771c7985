"""Sparse decode and sparse prefill, for checkpoints that were trained with dense attention.

Each block of keys has a 2-bit sketch. A generating query scores every token from the sketches,
attends to the top k, and estimates the rest from samples. Prompt tokens choose whole blocks.
"""

from collections.abc import Hashable
from dataclasses import dataclass, fields
from functools import cached_property
from numbers import Real
from typing import Any

import torch

from nsa_backend._core.arguments import require_count
from nsa_backend._core.batch import BatchMetadata
from nsa_backend._core.cache import PagedKVCache
from nsa_backend._core.layer_spec import LayerSpec, Limits
from nsa_backend._core.method import Method, Plan
from nsa_backend._core.summary import BLOCK_SIZE, Dims, SummaryFormat
from nsa_backend._triton import dense
from nsa_kernels.cache.sketch import Sketches, sketch_bytes, sketches
from nsa_kernels.common.block_indices import TopK
from nsa_kernels.common.counters import COUNTERS
from nsa_kernels.common.gpus import Gpu
from nsa_kernels.common.schedule import PREFILL_QUERY_BLOCK, SHARE_UNIT
from nsa_kernels.selection.prefill_scores import ANCHORS

from .paths import path_for

DEFAULT_SHARE = 1 / 16
_MOST_TAIL_SAMPLES = 256


class _Floor(int):
    """A budget that was left unset. It is the least of one that follows the context."""


@dataclass(frozen=True)
class SparseConfig:
    """Selection for a checkpoint that was trained with dense attention. Sizes are in tokens.

    Attributes:
        budget: The most keys that a query reads, `sink` and `local` included. Left unset, it is
            `budget_share` of the query's context, and at least 2048.
        sink: The blocks that hold this many first tokens are always kept.
        local: The blocks that hold this many last tokens up to the query are always kept.
        exact_below: A query with a shorter context than this attends to all of it.
        prefill: Whether prompt tokens select too. Each 128 of them share their choice.
        prefill_budget: Takes the place of `budget` for those. Left unset, it is twice
            `budget_share` of the context, and at least 8192.
        budget_share: From 1/4096 to 1/2, and by default 1/16. Give this or `budget`, not both.
    """

    budget: int = _Floor(2048)
    sink: int = 64
    local: int = 256
    exact_below: int = 8192
    prefill: bool = False
    prefill_budget: int = _Floor(8192)
    budget_share: float | None = None

    def __post_init__(self) -> None:
        for name, least in ("sink", 0), ("local", 1), ("exact_below", 0):
            require_count(name, getattr(self, name), least)
        for name, least in ("budget", 1), ("prefill_budget", ANCHORS.value):
            require_count(name, budget := getattr(self, name), least * BLOCK_SIZE)
            if budget % BLOCK_SIZE:
                raise ValueError(f"{name} must be a multiple of {BLOCK_SIZE}, not {budget}")
        self._make_room("budget", queries=1)
        if self.prefill is True:
            self._make_room("prefill_budget", PREFILL_QUERY_BLOCK.value)
        elif not (isinstance(self.prefill, Hashable) and self.prefill in {False, None}):
            raise ValueError(f"prefill must be a bool, not {self.prefill!r}")
        if (share := self.budget_share) is None:
            return
        if not (isinstance(share, Real) and 1 / SHARE_UNIT.value <= share <= 0.5):
            raise ValueError(f"budget_share must be a number from 1/4096 to 0.5, not {share!r}")
        if not isinstance(self.budget, _Floor):
            raise ValueError("budget is a fixed size, so give it or budget_share, not both")

    def __eq__(self, other: object) -> bool:
        """Compare the fields. A budget that is unset differs from a fixed one of its size."""
        if not isinstance(other, SparseConfig):
            return NotImplemented
        return self._identity == other._identity

    @property
    def _identity(self) -> list[tuple[object, bool]]:
        values = (getattr(self, field.name) for field in fields(self))
        return [(value, isinstance(value, _Floor)) for value in values]

    @property
    def _sink_blocks(self) -> int:
        return -(-self.sink // BLOCK_SIZE)

    def _make_room(self, name: str, queries: int) -> None:
        """Refuse a budget that cannot hold the forced blocks. An unset one grows to hold twice."""
        local_blocks = -(-(self.local + queries - 2) // BLOCK_SIZE) + 1
        forced, budget = (self._sink_blocks + local_blocks) * BLOCK_SIZE, getattr(self, name)
        if isinstance(budget, _Floor):
            object.__setattr__(self, name, _Floor(max(budget, 2 * forced)))
        elif budget < forced:
            raise ValueError(
                f"{name} {budget} cannot hold sink {self.sink} and local {self.local}, whose "
                f"blocks take up to {forced} tokens: raise the budget, or lower them"
            )

    def _rule_for(self, budget: int, share: float) -> TopK:
        parts = min(round(share * SHARE_UNIT.value), SHARE_UNIT.value - 1)  # some block is dropped
        return TopK(
            block=BLOCK_SIZE,
            topk=budget // BLOCK_SIZE,
            sink_blocks=self._sink_blocks,
            local=self.local,
            selects_from=max(self.exact_below, budget + 1),
            share=parts if isinstance(budget, _Floor) else 0,
        )

    @cached_property
    def _rule(self) -> TopK:
        free = self.budget - (self._sink_blocks + 1) * BLOCK_SIZE - self.local + 1
        samples = min(_MOST_TAIL_SAMPLES, self.budget // 8, free // 2)
        rule = self._rule_for(self.budget, self.budget_share or DEFAULT_SHARE)
        return rule._replace(tail_samples=samples)

    @cached_property
    def _prefill_rule(self) -> TopK | None:
        share = 2 * (self.budget_share or DEFAULT_SHARE)
        return self._rule_for(self.prefill_budget, share) if self.prefill else None


def _describe_budget(rule: TopK) -> str:
    size = rule.topk * rule.block
    if not rule.share:
        return f"budget {size}"
    return f"budget {rule.share / SHARE_UNIT.value:.2%} of the context and at least {size}"


class SketchFormat(SummaryFormat):
    """The bytes that `nsa_kernels.cache.sketch` describes."""

    def dtype(self, cache_dtype: torch.dtype) -> torch.dtype:
        return torch.int8

    def elements(self, dims: Dims) -> int:
        return sketch_bytes(dims[0])

    def kernel_view(self, rows: torch.Tensor, dims: Dims, scales: tuple[Any, Any]) -> Sketches:
        return sketches(rows)


class Sketch(Method[SparseConfig], config=SparseConfig):
    name = "sketch"
    reads_generating = True
    only_launches = True
    counters = COUNTERS
    summary = SketchFormat()

    @property
    def selects_from(self) -> int:
        rules = self.config._rule, self.config._prefill_rule
        return min(rule.selects_from for rule in rules if rule)

    def summarise(self, cache: PagedKVCache, slots: torch.Tensor) -> None:
        path_for(cache.device).write_sketches(cache, slots)

    def plan(self, batch: BatchMetadata, layer: LayerSpec, tokens: int) -> Plan:
        return path_for(batch.seq_lens.device).DensePlan(
            batch, layer, tokens, self.config._rule, self.config._prefill_rule
        )

    def workspace_bytes(self, gpu: Gpu, layer: LayerSpec, limits: Limits) -> int:
        config = self.config
        return dense.workspace_bytes(gpu, layer, limits, config._rule, config._prefill_rule)

    def describe(self) -> str:
        config = self.config
        text = (
            f"sparse decode (approximate) at contexts of {config._rule.selects_from} tokens or "
            f"more: {_describe_budget(config._rule)}, sink {config.sink}, local {config.local}"
        )
        if (rule := config._prefill_rule) is None:
            return text
        return f"{text}; sparse prefill from {rule.selects_from} tokens, {_describe_budget(rule)}"
