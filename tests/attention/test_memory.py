"""What the cache and a call take."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from conftest import TORCH
from methods.test_sparse import SMALL
from methods.test_trained import gates_for
from nsa_backend import NSAConfig, PagedKVCache, SparseConfig, write_kv
from nsa_backend._core.batch import BatchMetadata
from nsa_backend._core.layer_spec import LayerSpec, Limits
from nsa_backend._core.method import method_of
from nsa_backend._methods.given import GivenConfig
from nsa_backend._methods.infllm import InfLLMConfig
from nsa_backend._serving.layer import make_score_mod
from nsa_backend._tools.harness.launches import recording
from nsa_kernels.common.counters import COUNTERS
from nsa_kernels.common.gpus import KNOWN_GPUS, gpu_of
from support.batches import Batch

LLAMA, NSA_PAPER = LayerSpec(32, 8, (128, 128)), LayerSpec(128, 8, (128, 128))
NSA = method_of(NSAConfig())


def cache_bytes(dim, sparse):
    return PagedKVCache.allocate(2, 64, 2, dim, sparse=sparse).k.untyped_storage().nbytes()


@pytest.mark.parametrize("dim", [32, 64, 80, 96, 128, 256, 512])
def test_summaries_take_at_most_9_percent(dim):
    assert cache_bytes(dim, None) == 2 * 64 * 2 * 2 * dim * 2
    assert 1 < cache_bytes(dim, SparseConfig()) / cache_bytes(dim, None) <= 1.09


@pytest.mark.parametrize("dim", [32, 80, 128])
def test_summaries_of_the_released_size_are_enough(dim):
    """Callers allocate them, at 18 bytes a channel and 4 more for each block and KV head."""
    batch = Batch(TORCH, [(1, 700)], dim=dim, layout="NHD", sparse=SMALL)
    expected, like = batch.run(), batch.cache
    rows = like.summaries[..., : 18 * dim + 4]
    batch.cache = PagedKVCache(like.k, like.v, sparse=SMALL, summaries=rows)
    like.summaries.fill_(85)
    batch.write()
    assert torch.equal(batch.run(), expected)
    assert (like.summaries[..., 18 * dim + 4 :] == 85).all()


@pytest.mark.parametrize("arch", KNOWN_GPUS)
def test_the_workspace_is_bounded(arch):
    def workspace(sparse, max_len, layer=LLAMA):
        return method_of(sparse).workspace_bytes(
            KNOWN_GPUS[arch], layer, Limits(1024, 1024, max_len)
        )

    unshared = LLAMA._replace(window=1 << 20)
    assert workspace(None, 8192, unshared) == workspace(None, 1 << 20, unshared) < 160 << 20
    assert workspace(None, 8192) == workspace(None, 1 << 20) < 240 << 20
    fp8 = LLAMA._replace(cache_bytes=1)
    assert workspace(None, 8192, fp8) < (160 + 64) << 20  # a copy holds two contexts at most
    assert workspace(None, 1 << 20, fp8) < (160 + 512) << 20
    for power in range(13, 21):
        assert workspace(SparseConfig(prefill=True), 1 << power) < 384 << 20


class PeakBytes(TorchDispatchMode):
    """The most memory that new tensors hold at one time. It also counts meta tensors."""

    def __init__(self):
        super().__init__()
        self.peak, self._live = 0, {}

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if "empty" in function.__name__ or "zeros" in function.__name__:
            storage = result.untyped_storage()
            self._live[StorageWeakRef(storage)] = storage.nbytes()
            live = (size for each, size in self._live.items() if not each.expired())
            self.peak = max(self.peak, sum(live))
        return result


@pytest.mark.parametrize("arch", KNOWN_GPUS)
@pytest.mark.parametrize("max_len", [1 << 13, 1 << 17, 1 << 20])
@pytest.mark.parametrize(
    ("requests", "max_decode_len", "longest"), [(1, 1, 1), (256, 1, 1), (64, 4, 4), (16, 4, 8192)]
)
@pytest.mark.parametrize(
    "config", [None, SparseConfig(), SparseConfig(prefill=True)], ids=["exact", "sparse", "all"]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e5m2], ids=["bf16", "fp8"])
def test_a_step_allocates_no_more_than_was_reserved(
    config, arch, max_len, requests, max_decode_len, longest, dtype
):
    """On meta tensors, with the launches only recorded. ALiBi takes the most."""

    def tensor(*shape, dtype=torch.int32):
        return torch.empty(shape, dtype=dtype, device="meta")

    gpu, method = KNOWN_GPUS[arch], method_of(config)
    layer = LLAMA._replace(cache_bytes=dtype.itemsize)
    q = tensor((requests - 1) * max_decode_len + longest, 32, 128, dtype=torch.bfloat16)
    tensors = tensor(requests, max_len // 64), tensor(requests + 1), tensor(requests)
    batch = BatchMetadata(*tensors, longest, max_decode_len=max_decode_len)
    score_mod = make_score_mod(0.1, alibi_slopes=tensor(32, dtype=torch.float32))
    with recording(gpu) as launches:
        cache = PagedKVCache.allocate(8, 64, 8, 128, dtype, "meta", config)
        plan = method.plan(batch, layer, len(q))
        with PeakBytes() as used:
            plan.run(q, q, cache._view, score_mod)
    limits = Limits(len(q), requests * max_decode_len, max_len)
    assert launches and max_len < used.peak <= method.workspace_bytes(gpu, layer, limits)


@pytest.mark.parametrize(
    "config",
    [None, SparseConfig(prefill=True), NSAConfig(), InfLLMConfig(), GivenConfig(64, 8)],
    ids=["exact", "all", "nsa", "infllm", "given"],
)
@pytest.mark.parametrize(("requests", "longest"), [(1, 1), (40, 4), (1, 4096), (9, 4096)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e5m2], ids=["bf16", "fp8"])
def test_each_stage_allocates_what_it_states(config, requests, longest, dtype):
    """Never more, and over 80% of it. Not every buffer is in use with every option."""

    def tensor(*shape, dtype=torch.int32):
        return torch.empty(shape, dtype=dtype, device="meta")

    method, tokens = method_of(config), (requests - 1) * 4 + longest
    q, counters = tensor(tokens, 32, 128, dtype=torch.bfloat16), tensor(len(method.counters)).long()
    inputs = {"gates": q[..., :3], "block_indices": tensor(tokens, 8, 8)}
    inputs = {name: inputs[name] for name in method.inputs}
    batch = BatchMetadata(tensor(requests, 2048), tensor(requests + 1), tensor(requests), longest)
    with recording(KNOWN_GPUS["gfx942"]):
        cache = PagedKVCache.allocate(8, 64, 8, 128, dtype, "meta", method.summary and config)
        plan = method.plan(batch, LayerSpec.of(q, cache._view), tokens)
        call = plan.call(q, q, cache._view, make_score_mod(0.1), counters, **inputs)
        for stage in plan.stages:
            with PeakBytes() as used:
                stage.run(call)
            assert 0.8 * stage.workspace_bytes < used.peak <= stage.workspace_bytes, stage


@pytest.mark.parametrize("arch", KNOWN_GPUS)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim"), [(32, 32, 64), (28, 4, 128), (71, 1, 64), (8, 2, 512)]
)
@pytest.mark.parametrize(("requests", "tokens"), [(1, 1), (3, 16), (256, 3)])
def test_the_scratch_of_a_counted_draw_is_reserved_and_follows_no_length(
    arch, heads, kv_heads, dim, requests, tokens
):
    """Meta tensors hold no numbers, so this is also what a step takes that draws every token."""

    def tensor(*shape, dtype=torch.int32):
        return torch.empty(shape, dtype=dtype, device="meta")

    gpu, method, peaks = KNOWN_GPUS[arch], method_of(SparseConfig()), set()
    layer, counters = LayerSpec(heads, kv_heads, (dim, dim)), tensor(len(COUNTERS)).long()
    q = tensor(requests * tokens, heads, dim, dtype=torch.bfloat16)
    for max_len in 1 << 13, 1 << 20:
        tensors = tensor(requests, max_len // 64), tensor(requests + 1), tensor(requests)
        with recording(gpu):
            cache = PagedKVCache.allocate(8, 64, kv_heads, dim, q.dtype, "meta", method.config)
            plan = method.plan(
                BatchMetadata(*tensors, tokens, max_decode_len=tokens), layer, len(q)
            )
            with PeakBytes() as used:
                plan.run(q, q, cache._view, make_score_mod(0.1), counters)
        peaks.add(used.peak)
    (peak,) = peaks
    assert 0 < peak <= method.workspace_bytes(gpu, layer, Limits(len(q), len(q), 1 << 13))


@pytest.mark.parametrize(
    "sparse", [None, SparseConfig(), SparseConfig(prefill=True)], ids=["exact", "sparse", "all"]
)
@pytest.mark.parametrize("max_len", [1 << 15, 1 << 20])
def test_a_call_takes_no_more_than_was_reserved(gpu, sparse, max_len):
    batch = Batch(gpu, [(1, 20000)] * 15 + [(500, 20000)], (32, 8), 128, sparse=sparse)
    batch.table = torch.nn.functional.pad(batch.table, (0, max_len // 64 - batch.table.shape[1]))
    reserved = method_of(sparse).workspace_bytes(
        gpu_of(batch.q.device), LLAMA, Limits(515, 128, max_len)
    )
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = batch.run(max_query_len=500)
    assert torch.cuda.max_memory_allocated() - before <= out.nbytes + reserved + (2 << 20)


@pytest.mark.parametrize("arch", KNOWN_GPUS)
def test_nsa_prefill_never_holds_a_score_for_each_query_and_block(arch):
    """Those of 8k queries over 256k keys would take 1 GiB."""

    def workspace(max_len):
        return NSA.workspace_bytes(KNOWN_GPUS[arch], NSA_PAPER, Limits(8192, 256, max_len))

    assert workspace(1 << 18) < 192 << 20 and workspace(1 << 22) < 288 << 20


def test_nsa_takes_no_more_than_was_reserved(gpu):
    batch = Batch(gpu, [(8191, 1 << 18), (1, 5000)], (128, 8), 128, sparse=NSAConfig())
    gates, max_len = gates_for(batch), 64 * batch.table.shape[1]
    reserved = NSA.workspace_bytes(gpu_of(batch.q.device), NSA_PAPER, Limits(8192, 2, max_len))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = batch.run(max_query_len=8191, gates=gates)
    assert torch.cuda.max_memory_allocated() - before <= out.nbytes + reserved + (2 << 20)


class LargestTensor(torch.overrides.TorchFunctionMode):
    """Notes the bytes of the largest tensor that is made, views aside."""

    nbytes = 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if isinstance(result, torch.Tensor) and result._base is None:
            self.nbytes = max(self.nbytes, result.nbytes)
        return result


@pytest.mark.parametrize("sparse", [SparseConfig(), NSAConfig()], ids=["sketches", "means"])
def test_the_pytorch_path_writes_and_summarises_a_large_cache_in_parts(sparse, monkeypatch):
    monkeypatch.setenv("NSA_ROCM_INTERPRET", "0")
    k, v = torch.randn(2, 400 * 64, 4, 64, dtype=torch.float16).unbind()
    slots = torch.arange(len(k))
    whole, by_page = (
        PagedKVCache.allocate(400, 64, 4, 64, dtype=k.dtype, device="cpu", sparse=sparse)
        for _ in range(2)
    )
    with LargestTensor() as largest:
        write_kv(whole, k, v, slots)
    assert 0 < largest.nbytes <= 8 << 20 < k.nbytes
    for part in slots.split(64):
        write_kv(by_page, k[part], v[part], part)
    assert torch.equal(whole.v, by_page.v) and torch.equal(whole.summaries, by_page.summaries)
