"""NSA and InfLLM-V2, which score blocks by their means."""

import torch

from nsa_backend._core.layer_spec import MeanScoring
from nsa_kernels.attention.output import Output
from nsa_kernels.common.addressing import rows
from nsa_kernels.common.block_indices import BlockIndices
from nsa_kernels.common.launch import constant
from nsa_kernels.common.work_list import UNBOUNDED
from nsa_kernels.selection.mean_scores import Scores, score

from ..stage import Buffer, Call, Launch, Step
from ..streams import fork
from .query_blocks import QueryBlocks

SCORE_BYTES = 256 << 20
"""The cap on the workspace for block scores, unless one program for each KV head needs more."""

_COMPRESSED, _SELECTED, _WINDOW = range(3)  # the branches, in the order of NSA's gates


class Trained(QueryBlocks):
    """Launches these variants. Each branch of NSA adds its gated result to the output.

    NSA        `compressed`, then `score` beside `window`, and `union`
    InfLLM-V2  `normaliser`, `score_pairs` and `union`
    """

    def __init__(self, step: Step, scoring: MeanScoring, short: bool) -> None:
        super().__init__(step, scoring.rule, short)
        self._scoring, layer, block = scoring, step.layer, scoring.rule.block
        means, scorer = (
            ("normaliser", "score_pairs") if scoring.quarters else ("compressed", "score")
        )
        # Each key of a tile of means stands for a block of the context.
        self._means = self._attention(means, keys=self._config(means).keys * block)

        config = self._config(scorer)
        per_item = Buffer((2 * layer.kv_heads, self.size, self._max_blocks))  # two slots a program
        items = max(1, min(step.items_to_fill(config), SCORE_BYTES // per_item.nbytes))
        self._scores = Buffer((items * per_item.shape[0], *per_item.shape[1:]))
        jobs = dict(rows=self.size * layer.group, keys=config.keys * block, query_block=self.size)
        self.score = Launch(config, self._request(config, items, **jobs))
        self._lse = Buffer((step.tokens, layer.heads))

        self._window = None
        if scoring.branch_window:
            reach = scoring.branch_window + self._config("window").rows // layer.group
            self._window = self._attention("window", reach=min(reach, UNBOUNDED))

    @property
    def scheduled(self) -> list[Launch]:
        return [self._means, self.score, self.union, *([self._window] if self._window else [])]

    @property
    def workspace_bytes(self) -> int:
        window = self._window.workspace_bytes if self._window else 0
        attending = max(self._means.workspace_bytes, self.union.workspace_bytes, window)
        return self._lse.nbytes + self._list_bytes + max(self._scores.nbytes, attending)

    def run(self, call: Call) -> None:
        call = self._in_blocks(call)
        lse = self.attend_to_means(_for_branch(call, _COMPRESSED))
        with fork(call.q.device, self._short and self._window is not None) as second_stream:
            indices = self.select(call, lse)
            if self._window is not None:
                mask = call.mask._replace(window=constant(self._scoring.branch_window))
                with second_stream:  # top-k leaves the memory idle
                    self._window.run(_for_branch(call, _WINDOW)._replace(mask=mask))
        self.union.run(_for_branch(call, _SELECTED), indices)

    def _over_means(self, call: Call) -> Call:
        (k, v), per_key = call.cache.summary_view, constant(2 if self._scoring.quarters else 1)
        context = self._in_blocks(call).context._replace(k=k, v=v, means_per_key=per_key)
        return call._replace(context=context)

    def attend_to_means(self, call: Call) -> torch.Tensor:
        """Attend to the blocks' means, and return the log-sum-exp, which `select` needs."""
        out = call.out._replace(lse=self._lse.new(call))
        self._means.run(self._over_means(call)._replace(out=out))
        return out.lse

    def select(self, call: Call, lse: torch.Tensor) -> BlockIndices:
        """Score the blocks, and take each query's top k."""
        _, q, _, context, _, score_mod, counters, _ = self._over_means(call)
        scores = Scores(self._scores.new(call), self._max_blocks, self._scores.shape[0] // 2)
        indices, work = self._new_indices(call), self.score.work
        configs = self.score.config, self._step.config("choose")
        score(indices, scores, q, lse, score_mod.scale, context, work, counters, configs)
        return indices


def _for_branch(call: Call, branch: int) -> Call:
    """The call with one branch's output. Without gates, only the selected branch has any."""
    if (gates := call.inputs.get("gates")) is None:
        return call._replace(out=Output(call.out.rows if branch == _SELECTED else None))
    adds = constant(branch != _COMPRESSED)
    return call._replace(out=Output(call.out.rows, gates=rows(gates[..., branch:]), adds=adds))
