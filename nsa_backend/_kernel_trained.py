"""The Triton path for checkpoints that were trained sparse, where every query has a list.

    NSA        compressed -> score, beside window -> union, each branch added to the output
    InfLLM-V2  normaliser -> score_pairs -> union

Short runs of queries and long ones go through those stages apart, with tiles of their own.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import triton

from nsa_kernels import worklist
from nsa_kernels.addressing import Context, Paged, rows
from nsa_kernels.configs import SHORT_ROWS, TEAM_ROWS, trained_rows
from nsa_kernels.gpus import Gpu, gpu_of
from nsa_kernels.lists import LARGEST_TEAM, Rule, Selection, team_lists
from nsa_kernels.output import Output
from nsa_kernels.score import Scores, score
from nsa_kernels.softmax import FLOOR, LOG2_E, Logits
from nsa_kernels.tiles import SCORE_ROLES, Shape, Tile, constant
from nsa_kernels.unite import unite
from nsa_kernels.worklist import DECODE, PREFILL, UNBOUNDED, Batch, Cut, Order

from ._cache import PagedKVCache
from ._config import NSAConfig, TrainedConfig
from ._stages import Launcher, Stage, fork, partial_rows, shape_of, target, visibility_of
from ._step import Step

SCORE_BYTES = 256 << 20
"""The cap on the scratch for block scores, unless one program for each KV head needs more."""


def roles_of(config: TrainedConfig) -> tuple[str, ...]:
    if isinstance(config, NSAConfig):
        return ("compressed", "score", "union", "window")[: 4 if config.window else 3]
    return "normaliser", "score_pairs", "union"


def _team(group: int, short: bool) -> int:
    """The queries that share a list."""
    fit = (SHORT_ROWS if short else TEAM_ROWS) // triton.next_power_of_2(group)
    return min(max(fit, 1), LARGEST_TEAM)


def _capacity(rule: Rule, team: int, max_blocks: int) -> int:
    """The longest list: of a team that shares nothing, or that has only just begun to select."""
    longest = max(team * rule.kept, (rule.selects_from + team - 2) // rule.block + 1)
    return triton.cdiv(min(longest, max_blocks), 16) * 16


def _score_target(gpu: Gpu, tile: Tile, kv_heads: int, team: int, max_blocks: int) -> int:
    """As many items as fill the GPU, or as `SCORE_BYTES` has two slots for."""
    affordable = SCORE_BYTES // (2 * kv_heads * team * max_blocks * 4)
    return max(1, min(target(gpu, tile, kv_heads), affordable))


def _max_blocks(tokens: int, rule: Rule) -> int:
    return triton.cdiv(tokens, 16 * rule.block) * 16


def scratch_bytes(
    gpu: Gpu,
    shape: Shape,
    heads: int,
    kv_heads: int,
    config: TrainedConfig,
    tokens: int,
    requests: int,
    max_len: int,
) -> int:
    """A bound on the scratch of one call, work lists aside."""
    launcher, rule, sizes = Launcher(gpu, shape), config._rule, []
    max_blocks = _max_blocks(max_len, rule)
    for short in True, False:
        team, passing = _team(heads // kv_heads, short), []
        for role in roles_of(config):
            tile = launcher.tile(role, trained_rows(role, short))
            if role in SCORE_ROLES:
                items = _score_target(gpu, tile, kv_heads, team, max_blocks)
                passing.append(2 * items * kv_heads * team * max_blocks)
            else:
                passing.append(partial_rows(gpu, tile, kv_heads) * (shape.value_dim + 1))
        teams = min(tokens, tokens // team + requests + 1)
        sizes.append(max(passing) + teams * kv_heads * (3 * _capacity(rule, team, max_blocks) + 1))
    return 4 * (max(sizes) + tokens * heads)


class Runs(NamedTuple):
    """The short runs of queries in a step, or the long ones."""

    short: bool
    team: int
    teams: int  # a bound
    stages: dict[str, Stage]


class _TeamPlan:
    """The work lists of one step for some roles. Making them reads nothing back from the device."""

    def __init__(
        self, step: Step, q: torch.Tensor, cache: PagedKVCache, rule: Rule, roles: Sequence[str]
    ) -> None:
        assert step.block_table is not None
        tokens, requests = len(q), len(step.seq_lens)
        self._step, self._rule, self._table = step, rule, step.block_table
        self._launcher = Launcher(gpu_of(q.device), shape_of(cache, q.itemsize))
        self._kv_heads, self._group = cache.kv_heads, q.shape[1] // cache.kv_heads
        self._max_blocks = _max_blocks(self._table.shape[1] * cache.page_size, rule)
        self._causal = visibility_of(replace(step, window=None))

        # A kind of run that is surely absent is left out, and the other then takes every request.
        short_len, kinds = _team(self._group, short=True), [True, False]
        if step.max_query_len <= short_len:
            short_len, kinds = UNBOUNDED, [True]
        elif requests == 1:
            short_len, kinds = 0, [False]

        self.runs, wanted = [], []
        for short in kinds:
            team = _team(self._group, short)
            teams = requests if short and len(kinds) == 2 else tokens // team + requests + 1
            self.runs.append(runs := Runs(short, team, min(teams, tokens), {}))
            for role in roles:
                tile = self._launcher.tile(role, trained_rows(role, short))
                wanted.append((runs, role, tile, self._order(role, tile, runs, tokens)))
        batch, orders = Batch(step.query_start, step.seq_lens, None), [row[3] for row in wanted]
        lists = worklist.plan(batch, tokens, orders, short_len, 0, self._launcher.tile("plan"))
        for (runs, role, tile, _), work in zip(wanted, lists, strict=True):
            runs.stages[role] = Stage(tile, work)

    def _order(self, role: str, tile: Tile, runs: Runs, tokens: int) -> Order:
        gpu, group, short, team = self._launcher.gpu, self._group, runs.short, runs.team
        cut = self._cut(role, tile, team, short)
        jobs = runs.teams * triton.cdiv(team * group, cut.rows)
        if not cut.team and not short:
            jobs = tokens * group // cut.rows + len(self._step.seq_lens) + 1
        items = target(gpu, tile, self._kv_heads)
        if role in SCORE_ROLES:
            items = _score_target(gpu, tile, self._kv_heads, team, self._max_blocks)
        elif role == "unite" or (short and cut.reach < UNBOUNDED and 2 * jobs > items):
            items = 1  # jobs of one short length, and too many to split: this saves the merge
        return Order(cut, jobs, items)

    def _cut(self, role: str, tile: Tile, team: int, short: bool) -> Cut:
        group, rule = self._group, self._rule
        cut = Cut((DECODE if short else PREFILL).value, group, tile.rows, tile.keys, UNBOUNDED)
        if role == "window":
            return cut._replace(reach=min((self._step.window or 0) + tile.rows // group, UNBOUNDED))
        if role == "union":
            reach = _capacity(rule, team, self._max_blocks) * rule.block
            return cut._replace(reach=reach, team=team)
        if role == "unite":
            return cut._replace(rows=team * group, keys=1, reach=1, team=team)
        cut = cut._replace(keys=tile.keys * rule.block)
        return cut._replace(rows=team * group, team=team) if role in SCORE_ROLES else cut

    def _context(self, keys: tuple[Paged, Paged], means_per_key: int = 0) -> Context:
        constants = map(constant, (self._group, self._rule.block, means_per_key))
        return Context(*keys, self._table, self._table.stride(0), *constants)

    def _lists(self, runs: Runs, members: bool) -> Selection:
        shape = runs.teams, self._kv_heads, _capacity(self._rule, runs.team, self._max_blocks)
        return team_lists(self._rule, shape, runs.team, members, self._table.device)


class TrainedPlan(_TeamPlan):
    """It serves every layer whose q and cache are shaped like those that it was made with."""

    def __init__(
        self, step: Step, q: torch.Tensor, cache: PagedKVCache, config: TrainedConfig
    ) -> None:
        step = replace(step, window=config.window if isinstance(config, NSAConfig) else None)
        self.roles, self._window = roles_of(config), visibility_of(step)
        super().__init__(step, q, cache, config._rule, self.roles)

    def run(
        self,
        out: torch.Tensor,
        q: torch.Tensor,
        cache: PagedKVCache,
        logits: Logits,
        sparse_count: torch.Tensor | None = None,
        gates: torch.Tensor | None = None,
    ) -> None:
        def branch(number: int) -> Output:
            if gates is None:
                return Output(rows(out) if number else None)
            return Output(rows(out), None, rows(gates[..., number:]), constant(number > 0))

        attend, context = self._launcher.attend, self._context(cache._paged)
        for runs in self.runs:
            log_masses = self.attend_to_means(runs, branch(0), q, cache, logits)
            with fork(q.device, runs.short and "window" in runs.stages) as aside:
                selection = self.select(runs, log_masses, q, cache, logits, sparse_count)
                if "window" in runs.stages:
                    with aside:  # while the blocks are chosen, which leaves the memory idle
                        attend(runs.stages["window"], branch(2), q, context, self._window, logits)
            attend(runs.stages["union"], branch(1), q, context, self._causal, logits, selection)
            del selection

    def _over_means(self, cache: PagedKVCache) -> Context:
        return self._context(cache._compressed, means_per_key=1 if "score" in self.roles else 2)

    def attend_to_means(
        self, runs: Runs, out: Output, q: torch.Tensor, cache: PagedKVCache, logits: Logits
    ) -> torch.Tensor:
        """Gives that softmax's log-sum-exp, which `select` needs."""
        out = out._replace(log_masses=q.new_empty(q.shape[:2], dtype=torch.float32))
        stage = runs.stages[self.roles[0]]
        self._launcher.attend(stage, out, q, self._over_means(cache), self._causal, logits)
        return out.log_masses

    def select(
        self,
        runs: Runs,
        log_masses: torch.Tensor,
        q: torch.Tensor,
        cache: PagedKVCache,
        logits: Logits,
        sparse_count: torch.Tensor | None = None,
    ) -> Selection:
        """Score the blocks, and choose among them."""
        (tile, work), context = runs.stages[self.roles[1]], self._over_means(cache)
        sizes = self._kv_heads, runs.team, self._max_blocks
        programs = _score_target(self._launcher.gpu, tile, *sizes) * self._kv_heads
        scratch = q.new_empty((2 * programs, *sizes[1:]), dtype=torch.float32)
        selection, scores = self._lists(runs, runs.team > 1), Scores(scratch, sizes[2], programs)
        tiles = tile, self._launcher.tile("choose")
        score(selection, scores, q, log_masses, logits.scale, context, work, sparse_count, tiles)
        return selection


class ChosenPlan(_TeamPlan):
    """Attention over blocks that the caller chose: `chosen` [tokens, kv_heads, count]."""

    def __init__(
        self, step: Step, q: torch.Tensor, cache: PagedKVCache, chosen: torch.Tensor, block: int
    ) -> None:
        self._chosen = chosen
        rule = Rule(block, chosen.shape[2] + 1, 0, 1, 0)  # a list also holds each query's own block
        super().__init__(step, q, cache, rule, ("unite", "union"))

    def run(
        self, out: torch.Tensor, q: torch.Tensor, cache: PagedKVCache, logits: Logits
    ) -> torch.Tensor:
        """Gives the natural log-sum-exp."""
        log_masses = q.new_empty(q.shape[:2], dtype=torch.float32)
        context = self._context(cache._paged)
        for runs in self.runs:
            selection, (tile, work) = self._lists(runs, True), runs.stages["unite"]
            unite(selection, self._chosen, context, work, tile)
            arguments = Output(rows(out), log_masses), q, context, self._causal, logits
            self._launcher.attend(runs.stages["union"], *arguments, selection)
        return log_masses.masked_fill_(log_masses <= FLOOR.value, -torch.inf).div_(LOG2_E.value)
