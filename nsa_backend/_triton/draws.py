"""Sparse decode: its workspace, and its launches.

    total -> draw -> merge

Those are the names of kernel variants, and `nsa_kernels.common.draw_rule` has the rule.
"""

import math
from collections.abc import Callable

import torch
import triton

from nsa_backend._core.layer_spec import LayerSpec
from nsa_kernels.attention.merge import merge
from nsa_kernels.attention.output import Output
from nsa_kernels.common import shipped
from nsa_kernels.common.draw_rule import TEAM, DrawRule
from nsa_kernels.common.launch import constant
from nsa_kernels.common.work_list import LARGEST_TARGET
from nsa_kernels.selection.draw import WORD_TOKENS, Lists, draw_and_attend, queries_per_job
from nsa_kernels.selection.totals import FACTS, Prepared, find_totals

from .launcher import Launch, Launcher, target_work_items
from .sketch import Inputs

_FEW_SPLITS = 4  # of a job

ROUND_TOKENS = 16384
"""How many tokens a program scans before it attends to those that it drew."""

LIST_BYTES = 112 << 20
"""The cap on the lists of drawn tokens. Past it, a program runs several items in turn."""


class Drawing:
    """Sparse decode for a step of up to `queries` generating queries, `longest` in a request.

    Attributes:
        config: Of the draw.
        queries: That a job has room for.
        job_rows: How many rows of a job's tile are in use, at most.
        max_jobs: A bound on the step's jobs.
        target: The work items to aim for.
    """

    def __init__(
        self,
        launcher: Launcher,
        layer: LayerSpec,
        rule: DrawRule,
        requests: int,
        queries: int,
        longest: int,
    ) -> None:
        self._launcher, self._rule = launcher, DrawRule(*map(constant, rule))
        self.config = launcher.config("draw", shipped.DRAW_ROWS)
        per_job = queries_per_job(layer.group, longest, self.config)
        self.job_rows = per_job * min(layer.group, TEAM.value)
        teams = triton.cdiv(layer.group, TEAM.value)
        self.max_jobs = min(requests * triton.cdiv(longest, per_job), queries) * teams

        self._prepared = self.max_jobs, layer.kv_heads, self.job_rows
        self.target = target_work_items(launcher.gpu, self.config, layer.kv_heads)
        if self.max_jobs * _FEW_SPLITS > self.target:  # or rounding down would leave units idle
            self.target = min(2 * self.target, LARGEST_TARGET)
        items = self.max_jobs + self.target
        self._list_bytes = ROUND_TOKENS * (8 + per_job) // 2
        self._programs = min(items * layer.kv_heads, LIST_BYTES // self._list_bytes)
        self.queries = per_job

    def workspace_bytes(self) -> int:
        launcher = self._launcher
        prepared = math.prod(self._prepared) * (launcher.shape.key_dim + 4 * FACTS.value)
        partials = launcher.partial_rows(self.config, self.target) * (launcher.shape.value_dim + 2)
        return prepared + self._programs * self._list_bytes + 4 * partials

    def prepare(
        self, launch: Launch, out: Output, inputs: Inputs, lists: Lists | None = None
    ) -> Callable[[], None]:
        """Allocate the workspace, and return what launches the kernels, on whichever stream.

        Given `lists` that are many and long enough, the draws stay in them for a check to read.
        """
        (config, work, _), (q, sketches, context, score_mod, counters) = launch, inputs
        launcher, rule = self._launcher, self._rule

        def new(dtype: torch.dtype, *shape: int) -> torch.Tensor:
            return q.new_empty(shape, dtype=dtype)

        prepared = Prepared(
            new(torch.int8, *self._prepared, launcher.shape.key_dim),
            new(torch.float32, *self._prepared, FACTS.value),
            constant(self.job_rows),
        )
        lists = lists or Lists(
            new(torch.int32, self._programs, self.queries, ROUND_TOKENS // WORD_TOKENS.value),
            new(torch.int32, self._programs, ROUND_TOKENS),
            ROUND_TOKENS,
        )
        partials = launcher.new_partials(config, q, self.target)
        if counters is not None and counters.numel() > 1:
            out = out._replace(counters=counters)
            partials = partials._replace(dropped=new(torch.float32, len(partials.lse)))

        def run() -> None:
            total, merging = launcher.config("total"), launcher.config("merge")
            find_totals(prepared, q, context, score_mod, rule, work, counters, total)
            scored = prepared, q, sketches, context, score_mod, rule
            draw_and_attend(out, partials, lists, *scored, work, config)
            merge(out, partials, context, work, config.rows, merging, most_rows=self.job_rows)

        return run
