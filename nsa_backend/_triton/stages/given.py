"""Attention over blocks that the caller chose."""

from nsa_kernels.common.block_indices import TopK
from nsa_kernels.selection.union import union

from ..stage import Call, Launch, Step
from .query_blocks import QueryBlocks


class GivenBlocks(QueryBlocks):
    """Launches `unite`, `union` and `merge`."""

    def __init__(self, step: Step, rule: TopK, short: bool) -> None:
        super().__init__(step, rule, short)
        self._members = True  # a list holds each query's own block, which it may not have chosen
        config, rows = self._config("unite"), self.size * step.layer.group
        whole = self._request(config, target=1, rows=rows, keys=1, reach=1, query_block=self.size)
        self._unite = Launch(config, whole)  # one job for each query block, with no keys to split

    @property
    def scheduled(self) -> list[Launch]:
        return [self._unite, self.union]

    @property
    def workspace_bytes(self) -> int:
        return self._list_bytes + self.union.workspace_bytes

    def run(self, call: Call) -> None:
        call, indices, unite = self._in_blocks(call), self._new_indices(call), self._unite
        union(indices, call.inputs["block_indices"], call.context, unite.work, unite.config)
        self.union.run(call, indices)
