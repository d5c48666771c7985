"""Exact attention for short runs of queries that may share prefixes (cascade attention)."""

from nsa_kernels.attention.mask import Mask
from nsa_kernels.attention.merge import SharedPartials, merge
from nsa_kernels.common.draw_rule import DrawRule
from nsa_kernels.common.launch import constant
from nsa_kernels.scheduling.prefixes import LEVELS, SharingParams, find_prefixes
from nsa_kernels.scheduling.routing import SHARED_PREFIXES, Routing
from nsa_kernels.scheduling.schedule import ScheduleRequest

from ..attention import Attention, split_params
from ..stage import Buffer, Call, Launch, Step
from ..streams import fork
from .decode import Decode

_SPARED_PER_UNIT = 512
"""A segment must spare each compute unit this many keys of one head, to pay for its launch."""

_JOBS_PER_ITEM = 2  # the most jobs of segments, for each work item that it takes to fill the GPU
_LONGEST_SHARER = 128  # queries
_EVERY_KEY = Mask(constant(0), constant(False), None, None, constant(False))


class Cascade(Decode):
    """Launches `prefix` when planning, and then `decode` beside `shared`, and `merge`.

    Only the device knows whether anything is shared, so `shared` is always launched, and its
    programs end at once if it has no items. Given the `rule` of sparse decode, requests share a
    prefix only where that beats drawing, and are then exact.
    """

    SHARED = "shared"

    @staticmethod
    def is_needed(step: Step) -> bool:
        """A window is left out, since it seldom reaches back into a prefix."""
        can_share = step.paged and step.requests > 1 and step.layer.window is None
        return can_share and Decode.is_needed(step)

    def __init__(self, step: Step, rule: DrawRule | None = None) -> None:
        super().__init__(step)
        self._step, layer, config = step, step.layer, step.config(self.SHARED)
        self._params = SharingParams(
            layer.page_size,
            layer.group,
            config.rows,
            keys=max(config.keys, self.attention.config.keys),
            min_spared=_SPARED_PER_UNIT * step.gpu.units // layer.kv_heads,
            draws_from=rule.selects_from if rule else 0,
            draws=rule.budget if rule else 0,
        )
        target = step.items_to_fill(config)
        self._most_rows = min(self.short_len, step.batch.max_query_len) * layer.group
        self._most_jobs = _JOBS_PER_ITEM * target
        # A tree has fewer branches than leaves, and a request's rows are in `LEVELS` of them.
        full_jobs = LEVELS.value * step.requests * self._most_rows // config.rows
        jobs = min(self._most_jobs, step.requests - 1 + full_jobs)
        request = ScheduleRequest(split_params(step, SHARED_PREFIXES, config), jobs, target)
        self.shared = Attention(step, config, request, items=jobs + target)  # each is partial
        self._lse = Buffer((step.tokens, layer.heads))

    def route(self, routing: Routing) -> Routing:
        batch, config = self._step.batch, self._step.config("prefix")
        assert batch.block_table is not None
        tensors = batch.block_table, batch.query_start, batch.seq_lens
        self.prefixes = find_prefixes(
            *tensors, min(self.short_len, _LONGEST_SHARER), self._most_jobs, self._params, config
        )
        return routing._replace(short_len=self.short_len, prefixes=self.prefixes)

    @property
    def scheduled(self) -> list[Launch]:
        return [self.attention, self.shared]

    @property
    def workspace_bytes(self) -> int:
        return self.attention.workspace_bytes + self.shared.workspace_bytes + self._lse.nbytes

    def run(self, call: Call) -> None:
        own, shared, (_, segments, sharers) = self.attention, self.shared, self.prefixes
        if call.out.lse is None:  # the merge weighs a stored result by it
            call = call._replace(out=call.out._replace(lse=self._lse.new(call)))
        partials, theirs = own.new_partials(call), shared.new_partials(call)
        with fork(call.q.device) as second_stream:
            own.attend(call, partials)
            with second_stream:
                no_sinks = call.score_mod._replace(sinks=None)  # which count among the own keys
                on_prefixes = call._replace(mask=_EVERY_KEY, score_mod=no_sinks)
                shared.attend(on_prefixes, theirs, sharers=sharers)
        found = SharedPartials(theirs.results, theirs.lse, segments, constant(shared.config.rows))
        sizes = own.config.rows, self._step.config("merge")
        merge(call.out, partials, call.context, own.work, *sizes, found, self._most_rows)
