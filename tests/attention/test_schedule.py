"""The split-KV scheduler: every row and key is in one item, and no work list overflows."""

import heapq
import itertools
import math
import random
import statistics

import pytest
import torch

from nsa_backend._core.batch import MAX_CONTEXT, BatchMetadata
from nsa_backend._core.layer_spec import LayerSpec
from nsa_backend._triton.stage import Step
from nsa_backend._triton.stages.decode import Decode
from nsa_backend._triton.stages.prefill import Prefill
from nsa_kernels.common.gpus import KNOWN_GPUS, gpu_of
from nsa_kernels.common.kernel_config import KernelConfig
from nsa_kernels.common.work_list import UNBOUNDED, Item
from nsa_kernels.scheduling import schedule
from nsa_kernels.scheduling.routing import SHORT_RUNS, Routing, SplitParams
from nsa_kernels.scheduling.schedule import ScheduleRequest
from support import batches

KEYS = 64


def planned(path, contexts, target, fills_waves=False, queries=1):
    """The items of a decode step, which must fit their work list."""
    lengths = torch.tensor(contexts, dtype=torch.int32, device=path.device)
    starts = torch.arange(len(contexts) + 1, dtype=torch.int32, device=path.device) * queries
    params = SplitParams(SHORT_RUNS.value, 4, 16, KEYS, UNBOUNDED, fills_waves=fills_waves)
    request = ScheduleRequest(params, len(contexts) * math.ceil(queries / 4), target)
    routing = Routing(starts, lengths, len(contexts) * queries, short_len=queries)
    (work,) = schedule.plan(routing, [request], KernelConfig())
    items, merges = work.counts.tolist()
    assert items <= len(work.items) and merges <= len(work.merge_items)
    found = [Item(*row) for row in work.items[:items].tolist()]
    split = [item for item in found if item.kv_splits > 1]
    assert [item.partial for item in split] == list(range(len(split)))
    assert len(split) <= request.max_partials
    listed = [Item(*row) for row in work.merge_items[:merges].tolist()]
    assert listed == [item for item in split if item.kv_split == 0]
    return found


def busy_share(items, units):
    """How busy that many units are, if each takes the next item as it becomes free."""
    ends = [0.0] * units
    for item in items:
        heapq.heapreplace(ends, ends[0] + item.seq_len / item.kv_splits)
    return statistics.mean(ends) / max(ends)


@pytest.mark.parametrize(("requests", "target"), [(1, 49), (7, 49), (8, 49), (3, 2432)])
@pytest.mark.parametrize("tiles", [64, 12345, 1 << 18])
def test_equal_requests_lose_no_kv_split(kernels, requests, target, tiles):
    each = min(target // requests, tiles // 2)
    assert len(planned(kernels, [tiles * KEYS] * requests, target)) == requests * each


@pytest.mark.parametrize("requests", [1, 5, 6, 7, 12, 13, 17, 19, 25, 38])
def test_any_number_of_equal_decodes_keeps_the_gpu_busy(kernels, requests):
    """With each share rounded down, 7 and 13 requests would leave nearly half of it idle."""
    items = planned(kernels, [64 * KEYS] * requests, target=12, fills_waves=True)
    assert busy_share(items, 12) > 0.82


def test_a_tail_may_begin_within_a_request(kernels):
    items = planned(kernels, [64 * KEYS], target=12, fills_waves=True, queries=4 * 13)
    assert [item.kv_splits for item in items] == [1] * 12 + [12] * 12


@pytest.mark.parametrize("window", [None, 700], ids=["may-share", "window"])
def test_decodes_with_a_tail(kernels, window):
    config = batches.Batch(kernels, [(1, 1)]).plan().stage(Decode).attention.config
    full = gpu_of(torch.empty(0, device=kernels.device).device).units * config.per_unit // 2
    batch = batches.Batch(kernels, [(1, 800)] * (full + 1))
    assert batch.plan(window).stage(Decode).attention.work.counts[0] > full + 2
    batch.check(window=window)


@pytest.mark.parametrize(("queries", "is_turn"), [(9, True), (48, True), (49, False)])
def test_a_step_of_turns_takes_the_tallest_tile_of_decode(kernels, queries, is_turn):
    batch = batches.Batch(kernels, [(queries, 400), (1, 300), (5, 5)], heads=(4, 1))
    plan = batch.plan()
    assert (plan.stage(Decode).attention.config.rows == 64) == is_turn
    assert (plan.stage(Prefill) is None) == is_turn
    batch.check()


def test_kv_splits_times_tiles_fit_32_bits():
    """With the most programs and the smallest tile that a tuning table may ask for."""
    config = KernelConfig(keys=16, per_unit=32)
    batch = BatchMetadata(None, torch.zeros(2), torch.zeros(1), 1)
    step = Step(KNOWN_GPUS["gfx942"], batch, LayerSpec(1, 1, (64, 64)), tokens=1)
    assert step.items_to_fill(config) * (MAX_CONTEXT // config.keys) < 2**31


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("fills_waves", [False, True])
def test_a_ragged_batch_fits_its_work_list(kernels, seed, fills_waves):
    draw = random.Random(seed)
    least, queries = draw.choice([4, 12]), draw.choice([1, 10])
    contexts = [int(2 ** draw.uniform(least, draw.choice([14, 24]))) for _ in range(seed + 1)]
    target = draw.choice([1, 2, 5, 16, 49, 152, 2047])
    items = planned(kernels, contexts, target, fills_waves, queries)

    by_job = itertools.groupby(items, lambda item: (item.request, item.first_row))
    jobs = [(job, [(item.kv_split, item.kv_splits) for item in own]) for job, own in by_job]
    expected = itertools.product(range(len(contexts)), range(0, 4 * queries, 16))
    assert sorted(job for job, _ in jobs) == list(expected)
    assert all(splits == [(nth, len(splits)) for nth in range(len(splits))] for _, splits in jobs)
