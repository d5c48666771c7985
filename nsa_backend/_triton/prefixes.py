"""Exact attention for short runs of queries that may share prefixes.

    prefix, when planning;  then  decode, beside shared -> merge

Those are the names of kernel variants. Only the device knows whether anything is shared, so
`shared` is always launched, and its programs end at once if it has no items.
"""

import torch

from nsa_backend._core.batch import BatchMetadata
from nsa_backend._core.layer_spec import LayerSpec
from nsa_kernels.attention.attend import attend
from nsa_kernels.attention.mask import Mask
from nsa_kernels.attention.merge import SharedPartials, merge
from nsa_kernels.attention.output import Output
from nsa_kernels.common.addressing import Context
from nsa_kernels.common.block_indices import EVERY_BLOCK
from nsa_kernels.common.draw_rule import DrawRule
from nsa_kernels.common.kernel_config import KernelConfig
from nsa_kernels.common.launch import constant
from nsa_kernels.common.prefixes import LEVELS, SharingParams, find_prefixes
from nsa_kernels.common.score_mod import ScoreMod

from .launcher import Launch, Launcher, fork, target_work_items

_SPARED_PER_UNIT = 512
"""A segment must spare each compute unit this many keys of one head, to pay for its launch."""

_JOBS_PER_ITEM = 2  # the most jobs of segments, for each work item that it takes to fill the GPU
_EVERY_KEY = Mask(constant(0), constant(False), None, None, constant(False))


def can_share(batch: BatchMetadata, layer: LayerSpec) -> bool:
    """A window is left out, since it seldom reaches back into a prefix."""
    return batch.block_table is not None and len(batch.seq_lens) > 1 and layer.window is None


def sharing_workspace(launcher: Launcher) -> int:
    """The most float32 elements that the partial results of shared prefixes take."""
    return (_JOBS_PER_ITEM + 1) * launcher.partials_size(launcher.config("shared"))


class Sharing:
    """The prefixes that a step's short runs share, and attention for those runs.

    With a `rule`, requests share a prefix only where that beats drawing, and are then exact.

    Attributes:
        config: Of the attention to the prefixes.
        max_jobs: A bound on that attention's jobs.
    """

    def __init__(
        self,
        launcher: Launcher,
        batch: BatchMetadata,
        layer: LayerSpec,
        short_len: int,
        decode: KernelConfig,
        rule: DrawRule | None = None,
    ) -> None:
        assert batch.block_table is not None
        self._launcher, self.config = launcher, launcher.config("shared")
        self._most_rows = min(short_len, batch.max_query_len) * layer.group
        most_jobs = _JOBS_PER_ITEM * target_work_items(launcher.gpu, self.config, layer.kv_heads)
        params = SharingParams(
            layer.page_size,
            layer.group,
            self.config.rows,
            keys=max(self.config.keys, decode.keys),
            min_spared=_SPARED_PER_UNIT * launcher.gpu.units // layer.kv_heads,
            draws_from=rule.selects_from if rule else 0,
            draws=rule.budget if rule else 0,
        )
        tensors = batch.block_table, batch.query_start, batch.seq_lens
        self.prefixes = find_prefixes(
            *tensors, short_len, most_jobs, params, launcher.config("prefix")
        )
        # A tree has fewer branches than leaves, and a request's rows are in `LEVELS` of them.
        requests = len(batch.seq_lens)
        full_jobs = LEVELS.value * requests * self._most_rows // self.config.rows
        self.max_jobs = min(most_jobs, requests - 1 + full_jobs)

    def attend(
        self,
        own: Launch,
        shared: Launch,
        out: Output,
        q: torch.Tensor,
        context: Context,
        mask: Mask,
        score_mod: ScoreMod,
    ) -> None:
        """Attend to each request's own keys and to the shared ones, and merge the results."""
        launcher, (_, segments, sharers) = self._launcher, self.prefixes
        if out.lse is None:  # the merge weighs a stored result by it
            out = out._replace(lse=q.new_empty(q.shape[:2], dtype=torch.float32))
        partials = launcher.new_partials(own.config, q, own.target)
        theirs = launcher.new_partials(shared.config, q, items=len(shared.work.items))
        with fork(q.device) as second_stream:
            attend(out, q, context, mask, score_mod, EVERY_BLOCK, own.work, partials, own.config)
            with second_stream:
                options = _EVERY_KEY, score_mod._replace(sinks=None), EVERY_BLOCK  # a sink is own
                attend(out, q, context, *options, shared.work, theirs, shared.config, sharers)
        found = SharedPartials(theirs.results, theirs.lse, segments, constant(shared.config.rows))
        config = launcher.config("merge")
        merge(out, partials, context, own.work, own.config.rows, config, found, self._most_rows)
