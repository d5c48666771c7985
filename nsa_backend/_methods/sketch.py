"""Sparse decode and sparse prefill, for checkpoints that were trained with dense attention.

Each block of keys has a 2-bit sketch. A generating query estimates every token's weight from the
sketches, and draws the tokens that it reads by those weights. Prompt tokens draw whole blocks.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import torch

from nsa_backend._core.arguments import require_count, require_tokens
from nsa_backend._core.batch import BatchMetadata
from nsa_backend._core.cache_view import CacheView
from nsa_backend._core.layer_spec import LayerSpec, Limits
from nsa_backend._core.method import Method, Plan
from nsa_backend._core.summary import BLOCK_SIZE, Dims, SummaryFormat
from nsa_backend._triton import SketchPlan
from nsa_kernels.cache.sketch import Sketches, sketch_bytes, sketches
from nsa_kernels.common.counters import COUNTERS
from nsa_kernels.common.draw_rule import QUERY_BLOCK, SHARE_UNIT, DrawRule
from nsa_kernels.common.gpus import Gpu

from .paths import path_for

DEFAULT_PREFILL_SHARE = 1 / 3
DEFAULT_BUDGET = 1536
DEFAULT_PREFILL_BUDGET = 16384


@dataclass(frozen=True)
class SparseConfig:
    """Selection for a checkpoint that was trained with dense attention. Sizes are in tokens.

    Attributes:
        budget: A token is drawn with a chance of its estimated weight times this. It is no cap:
            a query reads more where its heads differ, or the sketches are noisy. None means 1536.
        sink: The blocks that hold this many first tokens are always kept.
        local: The blocks that hold this many last tokens up to the query are always kept.
        exact_below: A query with a shorter context than this attends to all of it.
        prefill: Whether prompt tokens select too. Each 128 of them share a draw of blocks.
        prefill_budget: About the keys that those read, and no cap either. If None, it is the
            most of 16384, a third of the context, and twice `budget_share` of it.
        budget_share: Makes the budget this share of a query's context, from 1/4096 to 1/2, where
            that is over 1536. Give this or `budget`, not both.
    """

    budget: int | None = None
    sink: int = 64
    local: int = 256
    exact_below: int = 8192
    prefill: bool = False
    prefill_budget: int | None = None
    budget_share: float | None = None

    def __post_init__(self) -> None:
        require_tokens("sink", self.sink, 0)
        require_tokens("local", self.local, 1)
        require_count("exact_below", self.exact_below, 0)
        for name in "budget", "prefill_budget":
            if (budget := getattr(self, name)) is not None:
                require_tokens(name, budget, BLOCK_SIZE)
                if budget % BLOCK_SIZE:
                    raise ValueError(f"{name} must be a multiple of {BLOCK_SIZE}, not {budget}")
        if not (isinstance(self.prefill, Hashable) and self.prefill in {True, False, None}):
            raise ValueError(f"prefill must be a bool, not {self.prefill!r}")
        if (share := self.budget_share) is None:
            return
        if not (isinstance(share, Real) and 1 / SHARE_UNIT.value <= share <= 0.5):
            raise ValueError(f"budget_share must be a number from 1/4096 to 0.5, not {share!r}")
        if self.budget is not None:
            raise ValueError("budget is a fixed size, so give it or budget_share, not both")
        object.__setattr__(self, "budget_share", float(share))  # JSON and ops take no other Real

    def _draw_rule(self, fixed: int | None, least: int, share: float, queries: int) -> DrawRule:
        """The rule for that many queries that share a draw. A `fixed` budget has no share."""
        budget, parts = fixed or least, 0 if fixed else round(share * SHARE_UNIT.value)
        sink_blocks = math.ceil(self.sink / BLOCK_SIZE)
        most_forced = sink_blocks + math.ceil((self.local + queries - 2) / BLOCK_SIZE) + 1
        selects_from = max(self.exact_below, budget + 1, most_forced * BLOCK_SIZE + 1)
        return DrawRule(budget, parts, sink_blocks, self.local, selects_from)

    @cached_property
    def _decode_rule(self) -> DrawRule:
        return self._draw_rule(self.budget, DEFAULT_BUDGET, self.budget_share or 0, queries=1)

    @cached_property
    def _prefill_rule(self) -> DrawRule | None:
        if not self.prefill:
            return None
        share = max(2 * (self.budget_share or 0), DEFAULT_PREFILL_SHARE)
        return self._draw_rule(
            self.prefill_budget, DEFAULT_PREFILL_BUDGET, share, QUERY_BLOCK.value
        )


def _describe_budget(size: int, share: int) -> str:
    if not share:
        return f"budget {size}"
    return f"budget {share / SHARE_UNIT.value:.2%} of the context and at least {size}"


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
    reads_is_decode = True
    only_launches = True
    counters = COUNTERS
    summary = SketchFormat()

    @property
    def selects_from(self) -> int:
        return min(self.thresholds)

    @property
    def thresholds(self) -> set[int]:
        rules = self.config._decode_rule, self.config._prefill_rule
        return {rule.selects_from for rule in rules if rule}

    def summarise(self, cache: CacheView, slots: torch.Tensor) -> None:
        path_for(cache.device).write_sketches(cache, slots)

    def plan(self, batch: BatchMetadata, layer: LayerSpec, tokens: int) -> Plan:
        return path_for(batch.seq_lens.device).SketchPlan(
            batch, layer, tokens, self.config._decode_rule, self.config._prefill_rule
        )

    def workspace_bytes(self, gpu: Gpu, layer: LayerSpec, limits: Limits) -> int:
        config = self.config
        return SketchPlan.workspace_bytes(
            gpu, layer, limits, config._decode_rule, config._prefill_rule
        )

    def describe(self) -> str:
        config, rule = self.config, self.config._decode_rule
        text = (
            f"sparse decode (approximate, drawn) at contexts of {rule.selects_from} tokens "
            f"or more: {_describe_budget(rule.budget, rule.share)}, "
            f"sink {config.sink}, local {config.local}"
        )
        if (prefill := config._prefill_rule) is None:
            return text
        budget = _describe_budget(prefill.budget, prefill.share)
        return f"{text}; sparse prefill from {prefill.selects_from} tokens, {budget}"
