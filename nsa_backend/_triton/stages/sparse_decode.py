"""Sparse decode, for the generating queries that draw. `draw_rule.py` has the rule."""

from collections.abc import Callable

import torch
import triton

from nsa_kernels.attention.merge import merge
from nsa_kernels.common.draw_rule import TEAM, DrawRule
from nsa_kernels.common.launch import constant
from nsa_kernels.common.work_list import LARGEST_TARGET, UNBOUNDED
from nsa_kernels.configs import shipped
from nsa_kernels.scheduling.routing import DRAWING_QUERIES, Routing
from nsa_kernels.scheduling.schedule import ScheduleRequest
from nsa_kernels.selection.draw import WORD_TOKENS, Lists, draw_and_attend, queries_per_job
from nsa_kernels.selection.totals import FACTS, Prepared, find_totals

from ..attention import SplitLaunch, split_params
from ..stage import Buffer, Call, Launch, Stage, Step, nbytes
from ..streams import fork

_FEW_SPLITS = 4  # of a job

ROUND_TOKENS = 16384
"""How many tokens a program scans before it attends to those that it drew."""

LIST_BYTES = 112 << 20
"""The cap on the lists of drawn tokens. Past it, a program runs several items in turn."""


class SparseDecode(Stage):
    """Launches `total`, `sparse_decode` and `merge`, beside `exact`.

    That is the stage for the short runs that do not draw. One of the two mostly has no work, so in
    a graph they take a stream each. If no context is long enough to draw, only `total` is launched,
    since it also counts the step's queries.
    """

    def __init__(self, step: Step, rule: DrawRule, exact: Stage | None) -> None:
        self._step, self._rule, self.exact = step, rule, exact
        self._may_draw = step.may_reach(rule.selects_from)
        layer, longest = step.layer, step.batch.max_decode_len
        config = step.config("sparse_decode", shipped.DRAW_ROWS)
        self.job_queries = queries_per_job(layer.group, longest, config)
        job_rows = self.job_queries * min(layer.group, TEAM.value)
        jobs = min(step.requests * triton.cdiv(longest, self.job_queries), step.tokens)
        jobs *= triton.cdiv(layer.group, TEAM.value)
        target = step.items_to_fill(config)
        if jobs * _FEW_SPLITS > target:  # or rounding down would leave units idle
            target = min(2 * target, LARGEST_TARGET)
        params = split_params(step, DRAWING_QUERIES, config, job_rows)
        self.drawing = SplitLaunch(step, config, ScheduleRequest(params, jobs, target))

        self._codes = Buffer((jobs, layer.kv_heads, job_rows, step.shape.key_dim), torch.int8)
        self._facts = Buffer((jobs, layer.kv_heads, job_rows, FACTS.value))
        marks = Buffer((self.job_queries, ROUND_TOKENS // WORD_TOKENS.value), torch.int32)
        drawn = Buffer((ROUND_TOKENS,), torch.int32)
        self.programs = min((jobs + target) * layer.kv_heads, LIST_BYTES // nbytes(marks, drawn))
        self._lists = [each._replace(shape=(self.programs, *each.shape)) for each in (marks, drawn)]

    def route(self, routing: Routing) -> Routing:
        batch = self._step.batch
        return (self.exact.route(routing) if self.exact else routing)._replace(
            selects_from=self._rule.selects_from if self._may_draw else UNBOUNDED,
            max_decode_len=batch.max_decode_len,
            is_decode=batch.is_decode,
            force_exact=batch.force_exact,
        )

    @property
    def scheduled(self) -> list[Launch]:
        return [*(self.exact.scheduled if self.exact else ()), self.drawing]

    @property
    def workspace_bytes(self) -> int:
        own = nbytes(self._codes, self._facts, *self._lists) + self.drawing.workspace_bytes
        return own + (self.exact.workspace_bytes if self.exact else 0)

    def run(self, call: Call) -> None:
        run_kernels = self.prepare(call)
        with fork(call.q.device, nth=1) as second_stream:
            with second_stream:
                run_kernels()
            if self.exact:
                self.exact.run(call)

    def prepare(self, call: Call, lists: Lists | None = None) -> Callable[[], None]:
        """Allocate the workspace, and return what launches the kernels, on whichever stream.

        Given `lists` that are many and long enough, the draws stay in them for a check to read.
        """
        if call.counts_everything:
            call = call._replace(out=call.out._replace(counters=call.counters))
        out, q, cache, context, _, score_mod, counters, _ = call
        config, work = self.drawing.config, self.drawing.work
        job_rows = self.drawing.request.params.rows
        prepared = Prepared(self._codes.new(call), self._facts.new(call), constant(job_rows))
        marks, drawn = self._lists
        lists = lists or Lists(marks.new(call), drawn.new(call), ROUND_TOKENS)
        partials, rule = self.drawing.new_partials(call), DrawRule(*map(constant, self._rule))

        def run_kernels() -> None:
            total, merging = self._step.config("total"), self._step.config("merge")
            find_totals(prepared, q, context, score_mod, rule, work, counters, total)
            if self._may_draw:
                scored = prepared, q, cache.summary_view, context, score_mod, rule
                draw_and_attend(out, partials, lists, *scored, work, config)
                merge(out, partials, context, work, config.rows, merging, most_rows=job_rows)

        return run_kernels
