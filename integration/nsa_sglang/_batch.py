"""SGLang's batch, translated into the library's `BatchMetadata`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind

from nsa_backend._serving import BatchMetadata, PlanCache

from ._exact_requests import EXACT_ROWS


class PoolStep(NamedTuple):
    """A step as one sub-pool sees it. A model's windowed layers may have slots of their own."""

    plans: PlanCache
    slots: torch.Tensor  # of the new tokens


def mark_rows(make: Callable[..., Any], kind: type, scheduled: Any, *rest: Any, **more: Any) -> Any:
    """Make a `ForwardBatch`, and note what only the scheduler's batch says of its requests.

    In a mixed batch, a prompt's last token looks like a generated one, and only the scheduler
    knows which it is. SGLang has a field for the boundary, but leaves it empty on GPUs.
    """
    batch = make(kind, scheduled, *rest, **more)
    if batch.forward_mode.is_mixed():
        batch.mixed_prefill_reqs = len(scheduled.reqs) - len(scheduled.decoding_reqs)
    EXACT_ROWS.note(scheduled)
    return batch


class Batches:
    """Buffers that hold each batch in turn, so that a CUDA graph replays on their live values."""

    def __init__(self, runner: Any, requests: int, tell_decode: bool) -> None:
        self._ids, self._page_size = runner.runner_ids, runner.page_size
        self._slots_of_requests = runner.req_to_token_pool.req_to_token
        self._tell_decode = tell_decode
        self._rows = torch.arange(requests + 1, dtype=torch.int32, device=runner.device)
        self._starts, self._lengths = torch.zeros_like(self._rows), torch.zeros_like(self._rows)
        self._is_decode = torch.zeros_like(self._rows, dtype=torch.bool)
        self._force_exact = torch.zeros_like(self._is_decode)
        shape = requests, -(-self._slots_of_requests.shape[1] // self._page_size)
        pools = runner.token_to_kv_pool.layer_router.sub_pools()
        self._tables = {pool.name: self._rows.new_zeros(shape) for pool in pools if pool.layer_ids}
        self.capacity = requests

    def load(
        self, batch: Any, exact_rows: list[bool], drafted: int = 0
    ) -> dict[str, BatchMetadata]:
        """Copy a `ForwardBatch` into the buffers, and return it as each sub-pool sees it.

        Before a graph's replay, `batch` has only a few fields, padded. Its lengths leave out draft
        tokens: the `drafted` ones, or those of a verify step.
        """
        requests, mode, decode_len = batch.batch_size, batch.forward_mode, 1
        if mode.is_decode_or_idle():
            starts, longest, prompts = self._rows, 1, 0
        elif mode.is_target_verify():
            drafted = longest = decode_len = batch.spec_info.draft_token_num
            starts, prompts = torch.mul(self._rows, drafted, out=self._starts), 0
        elif mode.is_extend_or_draft_extend_or_mixed(include_draft_extend_v2=True):
            starts, longest = self._starts, max(batch.extend_seq_lens_cpu)
            torch.cumsum(batch.extend_seq_lens, 0, dtype=torch.int32, out=starts[1 : requests + 1])
            prompts = requests if batch.mixed_prefill_reqs is None else batch.mixed_prefill_reqs
        else:
            raise NotImplementedError(f"nsa_rocm cannot run a batch of mode {mode.name}")
        lengths, is_decode, force_exact = self._lengths[:requests].copy_(batch.seq_lens), None, None
        if drafted:
            lengths += drafted
        if self._tell_decode:
            is_decode = torch.ge(self._rows[:requests], prompts, out=self._is_decode[:requests])
            force_exact = self._force_exact[:requests].zero_()
            if any(exact_rows[:requests]):
                flags = torch.tensor(exact_rows[:requests], device="cpu")
                force_exact[: len(flags)].copy_(flags, non_blocking=True)

        # Afresh at every step, since the radix cache swaps the pages of a running request.
        context = int(batch.seq_lens_cpu.max()) + drafted if requests else 0
        firsts = self._slots_of_requests[:, : context : self._page_size][batch.req_pool_indices]
        steps = {}
        for name, table in self._tables.items():
            table[:requests, : firsts.shape[1]] = self._slots_in(name, firsts) // self._page_size
            sizes = starts[: requests + 1], lengths, longest
            steps[name] = BatchMetadata(
                table[:requests],
                *sizes,
                is_decode,
                decode_len,
                force_exact=force_exact,
                max_seq_len=context,
            )
        return steps

    def with_slots(self, steps: dict[str, BatchMetadata], batch: Any) -> dict[str, PoolStep]:
        """Add the new tokens' slots to what `load` gave. A graph can capture this."""
        return {
            name: PoolStep(PlanCache(step), self._slots_in(name, batch.out_cache_loc))
            for name, step in steps.items()
        }

    def _slots_in(self, pool: str, slots: torch.Tensor) -> torch.Tensor:
        return self._ids.ids_in(IdSpaceKind(pool), slots)
