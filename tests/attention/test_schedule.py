"""The split-KV scheduler: every row and key is in one item, and no work list overflows."""

import itertools
import math
import random

import pytest
import torch

from nsa_backend._core.batch import MAX_CONTEXT, BatchMetadata
from nsa_backend._core.layer_spec import LayerSpec
from nsa_backend._triton.stage import Step
from nsa_backend._triton.stages.decode import Decode
from nsa_kernels.common.gpus import KNOWN_GPUS, gpu_of
from nsa_kernels.common.kernel_config import KernelConfig
from nsa_kernels.common.work_list import UNBOUNDED, Item
from nsa_kernels.scheduling import schedule
from nsa_kernels.scheduling.schedule import SHORT_RUNS, Routing, ScheduleRequest, SplitParams
from support import batches

KEYS = 64


def planned(path, contexts, target):
    """The items of a decode step, which must fit their work list."""
    lengths = torch.tensor(contexts, dtype=torch.int32, device=path.device)
    starts = torch.arange(len(contexts) + 1, dtype=torch.int32, device=path.device)
    params = SplitParams(SHORT_RUNS.value, group=4, rows=16, keys=KEYS, reach=UNBOUNDED)
    request = ScheduleRequest(params, max_jobs=len(contexts), target=target)
    routing = Routing(starts, lengths, len(contexts), short_len=4)
    (work,) = schedule.plan(routing, [request], KernelConfig())
    items, merges = work.counts.tolist()
    assert items <= len(work.items) and merges <= len(work.merge_items)
    return [Item(*row) for row in work.items[:items].tolist()]


@pytest.mark.parametrize(("requests", "target"), [(1, 49), (7, 49), (8, 49), (3, 2432)])
@pytest.mark.parametrize("tiles", [64, 12345, 1 << 18])
def test_equal_requests_lose_no_kv_split(kernels, requests, target, tiles):
    each = min(target // requests, tiles // 2)
    assert len(planned(kernels, [tiles * KEYS] * requests, target)) == requests * each


@pytest.mark.parametrize("share", [0.36, 0.52, 0.9])
@pytest.mark.parametrize("window", [None, 700], ids=["may-share", "window"])
def test_any_number_of_equal_decodes_fills_the_gpu(kernels, share, window):
    """The requests are that share of the work items that fill it, so they do not divide them."""
    config = batches.Batch(kernels, [(1, 1)]).plan().stage(Decode).attention.config
    full = gpu_of(torch.empty(0, device=kernels.device).device).units * config.per_unit // 2
    batch = batches.Batch(kernels, [(1, 800)] * math.ceil(share * full))
    assert full <= batch.plan(window).stage(Decode).attention.work.counts[0] <= 2 * full
    batch.check(window=window)


def test_kv_splits_times_tiles_fit_32_bits():
    """With the most programs and the smallest tile that a tuning table may ask for."""
    config = KernelConfig(keys=16, per_unit=32)
    batch = BatchMetadata(None, torch.zeros(2), torch.zeros(1), 1)
    step = Step(KNOWN_GPUS["gfx942"], batch, LayerSpec(1, 1, (64, 64)), tokens=1)
    assert step.items_to_fill(config) * (MAX_CONTEXT // config.keys) < 2**31


@pytest.mark.parametrize("seed", range(12))
def test_a_ragged_batch_fits_its_work_list(kernels, seed):
    draw = random.Random(seed)
    contexts = [int(2 ** draw.uniform(0, 24)) for _ in range(draw.randint(1, 9))]
    target = draw.choice([1, 2, 16, 49, 152, 2432])
    items = planned(kernels, contexts, target)

    partials = [item.partial for item in items if item.kv_splits > 1]
    assert partials == list(range(len(partials))) and len(partials) <= target
    by_request = itertools.groupby(items, lambda item: item.request)
    kv_splits = {request: [item.kv_split for item in own] for request, own in by_request}
    assert list(kv_splits) == list(range(len(contexts)))
    assert all(kv_splits[item.request] == list(range(item.kv_splits)) for item in items)
