"""Replayed calls against calls that plan and launch afresh. The two must agree bit for bit."""

import ctypes
import gc
import random
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from attention.test_dequantize import LONG, copy_short_runs
from attention.test_features import fp8_batch
from methods.test_sparse import SMALL
from methods.test_trained import INFLLM, NSA, gates_for
from nsa_backend import LatentCache, PagedKVCache, SparseConfig, paged_attention, write_kv
from nsa_backend._api import paged
from nsa_backend._core.batch import BatchMetadata
from nsa_backend._core.method import METHODS, method_of
from nsa_backend._methods import paths
from nsa_backend._methods.dsa import Dsa, DsaConfig
from nsa_backend._methods.exact import Exact
from nsa_backend._methods.mla import ABSORBED
from nsa_backend._serving.layer import Layer, PlanCache, make_score_mod
from nsa_backend._tools.harness.launches import recording
from nsa_backend._triton import replay
from nsa_kernels.common import launch
from nsa_kernels.common.gpus import KNOWN_GPUS
from support import oracle
from support.batches import Batch, poisoned

CONFIGS = {"exact": None, "sketch": SMALL, "nsa": NSA, "infllm": INFLLM}
each_method = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
MIXED, SHORT = [(1, 400), (9, 70)], [(1, 70), (1, 30)]


def _at_addresses(replayed, recorded):
    """The interpreter takes no bare pointers, so each becomes a tensor of the recorded dtype."""
    if isinstance(recorded, torch.dtype):
        element = (ctypes.c_char * recorded.itemsize).from_address(replayed)
        return torch.frombuffer(element, dtype=recorded)
    if isinstance(recorded, tuple):
        return getattr(recorded, "_make", tuple)(map(_at_addresses, replayed, recorded))
    return replayed


def _dtypes(argument):
    if isinstance(argument, tuple):
        return getattr(argument, "_make", tuple)(map(_dtypes, argument))
    return argument.dtype if isinstance(argument, torch.Tensor) else argument


@pytest.fixture
def launches(kernels, monkeypatch):
    """Counts the launches that go through Triton's own dispatch. The interpreter can replay too."""
    call_triton = launch.call_triton

    def interpreted(function, config, arguments):
        call_triton(function, config, arguments)
        gc.collect(1)  # the interpreter's own cycles would keep the call's buffers alive
        kinds = _dtypes(arguments)

        def run(*replayed):
            call_triton(function, config, _at_addresses(replayed[-len(kinds) :], kinds))

        return SimpleNamespace(run=run, function=None, packed_metadata=None)

    counted = mock.Mock()

    def dispatch(*arguments):
        counted()  # with no arguments, which it would keep alive
        return (call_triton if kernels.on_gpu else interpreted)(*arguments)

    monkeypatch.setattr(launch, "call_triton", dispatch)
    monkeypatch.setattr(paged, "_calls", replay.Replays())
    monkeypatch.setattr(paths, "_stores", replay.Replays())
    if not kernels.on_gpu:
        monkeypatch.setattr(replay, "_eager_stream", lambda device: 0)
    return counted


def afresh():
    return mock.patch.object(replay, "_eager_stream", lambda device: None)


def batches(path, lengths, config=None, count=2):
    """They have one signature, and share no tensor."""
    with afresh(), mock.patch.dict("os.environ", NSA_ROCM_INTERPRET="0"):
        return [Batch(path, lengths, (2, 1), 32, sparse=config, seed=n) for n in range(count)]


@each_method
def test_a_later_call_replays_on_its_own_tensors_and_lengths(kernels, launches, config):
    first, second = batches(kernels, MIXED, config)
    second.seq_lens -= 3
    counts = torch.zeros(2, 2, dtype=torch.int64, device=kernels.device)[:, :1]
    launches.reset_mock()
    for _ in range(2):
        first.run(gates=gates_for(first), sparse_count=counts[0])
    assert launches.call_count > 1
    launches.reset_mock()
    gates = None if (gates := gates_for(second)) is None else 1 - gates
    replayed = second.run(gates=gates, sparse_count=counts[1])
    assert launches.call_count == 0
    assert counts.flatten().tolist() == ([2, 1] if config else [0, 0])
    with afresh():
        assert torch.equal(replayed, second.run(gates=gates))
    assert [each.kept for each in paged._calls._recordings.values()] == [[]]


def test_a_replay_makes_its_own_copy_of_an_fp8_cache(kernels, launches, monkeypatch):
    """The long run comes second in the recorded call, and first in the replayed one."""
    copy_short_runs(monkeypatch)
    with afresh():
        first, second = (
            fp8_batch(kernels, "e4m3", list(zip(queries, (130, 150), strict=True)), (2, 1), 32)
            for queries in ((1, LONG), (LONG, 1))
        )
    for _ in range(2):
        first.run()
    launches.reset_mock()
    second.check()
    assert launches.call_count == 0
    assert [each.kept for each in paged._calls._recordings.values()] == [[]]


def test_a_call_with_another_signature_is_not_replayed(kernels, launches):
    (batch,) = batches(kernels, SHORT, count=1)
    per_head = torch.tensor([0.5, 0.1], device=kernels.device)
    batch.run()
    batch.check()
    for name, values in [
        ("scale", [0.3]),
        ("window", [9, 10]),
        ("softcap", [1.0, 2.0]),
        ("sinks", [per_head, per_head.half()]),
        ("alibi_slopes", [per_head]),
    ]:
        for value in values:
            batch.run(**{name: value})
            batch.check(**{name: value})  # which is recorded

    q = batch.q
    unaligned = q.new_empty(q.numel() + 1)[1:].view(q.shape)
    for other in unaligned, q.new_empty(q.shape[::-1]).permute(2, 1, 0):
        launches.reset_mock()
        batch.q = other.copy_(q)
        batch.check()
        assert launches.call_count > 0


def test_one_tensor_given_twice_does_not_tie_later_calls(kernels, launches):
    (batch,) = batches(kernels, SHORT, count=1)
    slopes = torch.tensor([0.5, 0.1], device=kernels.device)
    for _ in range(2):
        batch.check(sinks=slopes, alibi_slopes=slopes)
    batch.check(sinks=slopes + 3, alibi_slopes=slopes)


def test_a_replayed_call_is_still_checked(kernels, launches):
    (batch,) = batches(kernels, SHORT, count=1)
    batch.run()
    batch.run()
    arguments = batch.q, batch.cache, batch.table, batch.starts, batch.seq_lens
    inside = batch.cache.k.as_strided(batch.q.shape, batch.q.stride())
    with pytest.raises(ValueError, match="out shares memory with the cache"):
        paged_attention(*arguments, out=inside)
    batch.table[0, 0] = 99
    with pytest.raises(ValueError, match="names page 99"):
        batch.run()


@pytest.mark.parametrize("config", [SMALL, NSA], ids=["sketch", "nsa"])
def test_a_write_replays_into_another_cache(kernels, launches, config):
    def written(seed):
        cache = PagedKVCache.allocate(2, 64, 1, 32, kernels.dtype, kernels.device, config)
        k, v = torch.randn(2, 4, 1, 32, generator=torch.Generator().manual_seed(seed)).to(cache.k)
        write_kv(cache, k, v, torch.arange(60, 64, device=kernels.device) + 64 * seed)
        return cache

    written(0)
    written(0)
    launches.reset_mock()
    replayed = written(1)
    assert launches.call_count == 0 and replayed.summaries[1].any()
    with afresh():
        expected = written(1)
    assert all(torch.equal(part, expected._parts[name]) for name, part in replayed._parts.items())


def test_the_layers_of_a_step_replay_with_their_own_modifiers(kernels, launches):
    steps = batches(kernels, SHORT, count=4)
    scales, sinks = (
        [0.2, 0.2, 0.2, 0.1],
        torch.arange(16.0, device=kernels.device).view(4, 4)[:, :2],
    )
    plans, dispatched = PlanCache(steps[0].metadata()), []
    for batch, scale, sink in zip(steps, scales, sinks / 4, strict=True):
        batch.table = steps[0].table
        with afresh():
            batch.write()
        layer = Layer(make_score_mod(scale, sinks=sink.clone()), kernels.device)
        out = poisoned(batch.q.shape, batch.q.dtype, kernels.device)
        launches.reset_mock()
        with mock.patch.object(layer, "_warm_up"):
            layer.attend(out, batch.q, batch.cache, plans)
        dispatched.append(launches.call_count > 0)
        oracle.assert_close(out, batch.expected(scale=scale, sinks=sink))
    assert dispatched == [True, True, False, True]


def test_a_method_that_runs_pytorch_is_not_replayed(kernels, launches, monkeypatch):
    monkeypatch.setattr(Exact, "only_launches", False)
    for batch in batches(kernels, SHORT, count=3):
        launches.reset_mock()
        batch.check()
        assert launches.call_count > 0


class Operations(TorchDispatchMode):
    """Collects the PyTorch operations that neither allocate nor take a view."""

    def __init__(self):
        super().__init__()
        self.others = set()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if not (function.is_view or function.__name__.startswith(("empty.", "new_empty."))):
            self.others.add(function.__name__)
        return function(*arguments, **options or {})


@pytest.mark.parametrize("config", [None, SparseConfig(prefill=True), NSA, INFLLM], ids=CONFIGS)
@pytest.mark.parametrize(("requests", "longest"), [(1, 1), (3, 4), (1, 600), (3, 600)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e5m2], ids=["fp16", "fp8"])
def test_the_methods_that_say_so_only_launch(config, requests, longest, dtype):
    def tensor(*shape, dtype=torch.int32):
        return torch.empty(shape, dtype=dtype, device="meta")

    ours = {kind.name for kind in METHODS.values() if kind.only_launches}
    assert ours == {*CONFIGS, "mla", "dsa"}  # the next test has those two
    q, method = tensor(requests * longest, 16, 64, dtype=torch.float16), method_of(config)
    batch = BatchMetadata(tensor(requests, 99), tensor(requests + 1), tensor(requests), longest)
    layer = Layer(make_score_mod(0.1), "meta", method)
    inputs = {name: q[..., :3] for name in method.inputs}
    with recording(KNOWN_GPUS["gfx942"]) as launched:
        cache = PagedKVCache.allocate(8, 64, 4, 64, dtype, "meta", config)
        with Operations() as operations, mock.patch.object(layer, "_warm_up"):
            layer.write(cache, q[:, :4], q[:, :4], tensor(len(q)))
            layer.attend(q, q, cache, PlanCache(batch), **inputs)
    assert len(launched) > 2 and not operations.others


@pytest.mark.parametrize("method", [ABSORBED, Dsa(DsaConfig(64))], ids=["mla", "dsa"])
@pytest.mark.parametrize(("requests", "longest"), [(1, 1), (3, 4), (3, 600)])
def test_latent_attention_only_launches(method, requests, longest):
    tensor = partial(torch.empty, dtype=torch.int32, device="meta")
    q, layer = tensor(requests * longest, 16, 576).half(), Layer(make_score_mod(1), "meta", method)
    batch = BatchMetadata(tensor(requests, 99), tensor(requests + 1), tensor(requests), longest)
    inputs = {name: tensor(len(q), 64) for name in method.inputs}
    with recording(KNOWN_GPUS["gfx942"]) as launched:
        cache = LatentCache(tensor(8, 64, 576).half())
        with Operations() as operations, mock.patch.object(layer, "_warm_up"):
            layer.attend(q[..., :512], q, cache, PlanCache(batch), **inputs)
    assert len(launched) > 1 and not operations.others


def test_buffers_that_are_in_use_together_lie_apart():
    draw = random.Random(0)
    for _ in range(200):
        spans = [sorted(draw.choices(range(6), k=2)) for _ in range(draw.randrange(9))]
        buffers = [replay._Buffer(None, draw.randint(1, 9), *span) for span in spans]
        total = replay._lay_out(buffers)
        for now in range(6):
            live = [each for each in buffers if each.first_launch <= now <= each.last_launch]
            used = [byte for each in live for byte in range(each.start, each.start + each.size)]
            assert len(used) == len(set(used)) and all(byte < total for byte in used)
    in_turn = [replay._Buffer(None, size, nth, nth) for nth, size in enumerate([3, 8, 5])]
    assert replay._lay_out(in_turn) == 8
