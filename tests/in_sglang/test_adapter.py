"""The backend on SGLang's own pools, layers and batches, with no server."""

import json
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.kv.alloc.runner_ids import RunnerIds
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, ReqToTokenPool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.runtime_context import get_context
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from conftest import TORCH
from methods.test_sparse import check_sparse
from nsa_backend import SparseConfig
from nsa_kernels.common.gpus import gpu_of
from nsa_sglang import _pool
from nsa_sglang._backend import NSARocmBackend
from nsa_sglang._support import check_layer
from support import oracle, oracle_sparse
from support.batches import Batch
from support.selections import generating_queries

SELECTION = {"budget": 256, "local": 2, "exact_below": 0}
SPARSE = {"sparse": "decode", "exact_layers": 0, **SELECTION}
LAYOUTS = ["nhd", "hnd", "vectorized_5d"]
PAGE = 64


@pytest.fixture(autouse=True)
def context():
    with get_context().override_server_args(page_size=PAGE):
        yield


class Served:
    """One layer, whose requests have the pages and the contents of a `Batch`."""

    def __init__(
        self, monkeypatch, batch, layout="nhd", settings=None, kind=MHATokenToKVPool, **options
    ):
        monkeypatch.setenv("NSA_ROCM", json.dumps(settings or {}))
        monkeypatch.setattr(_pool, "room_is_reserved", True)
        monkeypatch.setenv("SGLANG_USE_HND_KVCACHE", str(layout == "hnd"))
        monkeypatch.setenv("SGLANG_AITER_KV_CACHE_LAYOUT", layout)
        monkeypatch.setattr(memory_pool, "_use_aiter", layout == "vectorized_5d")
        self.batch, like, self.device = batch, batch.cache, batch.path.device
        sizes = like.pages * PAGE, PAGE, like.dtype, like.kv_heads, like.head_dim
        self.pool = kind(*sizes, layer_num=1, device=self.device, enable_memory_saver=False)
        assert self.pool.kv_cache_layout == layout
        for buffer in self.pool.get_kv_buffer(0):
            buffer.copy_(torch.tensor(torch.nan))

        requests = ReqToTokenPool(len(batch.lengths), 5000, self.device, False)
        self.slots = requests.req_to_token
        for request, (_, length) in enumerate(batch.lengths):  # row 0 and page 0 are padding
            self.slots[request + 1, :length] = batch.slots(request) + PAGE
        self.layer = RadixAttention(4, 64, 64**-0.5, 2, layer_id=0, **options)
        for name, scale in batch.scales.items():
            setattr(self.layer, name, torch.tensor(scale, device=self.device))
            setattr(self.layer, f"{name}_float", scale)
        shared = dict(token_to_kv_pool=self.pool, page_size=PAGE, device=self.device)
        runner = SimpleNamespace(
            **shared,
            runner_ids=RunnerIds(
                req_to_token=self.slots, token_to_kv_pool_allocator=None, **shared
            ),
            req_to_token_pool=requests,
            model=self.layer,
            model_config=SimpleNamespace(
                hf_text_config=None, context_len=1 << 20, is_generation=True
            ),
            dtype=batch.path.dtype,
            is_draft_worker=False,
            spec_algorithm=SpeculativeAlgorithm.NONE,
        )
        self.backend = NSARocmBackend(runner)

    def inputs(self, spans, mode):
        """A `ForwardBatch` with its k and v, for a range of positions of some requests."""
        rows = torch.tensor([request + 1 for request in spans], device=self.device)
        lengths, counts = (
            torch.tensor([at.stop for at in spans.values()]),
            list(map(len, spans.values())),
        )
        slots = torch.cat(
            [self.slots[request + 1, at.start : at.stop] for request, at in spans.items()]
        )
        batch = ForwardBatch(
            mode, len(spans), slots, rows, lengths.to(self.device), slots.long(), 0
        )
        batch.seq_lens_cpu, batch.extend_seq_lens_cpu = lengths, counts
        batch.extend_seq_lens = torch.tensor(counts, dtype=torch.int32, device=self.device)
        k, v = (
            torch.cat([x[request][at.start : at.stop] for request, at in spans.items()])
            for x in (self.batch.k, self.batch.v)
        )
        return batch, k, v

    def fill(self, fused=False):
        """Caches what comes before the batch's queries. With `fused`, SGLang itself writes it."""
        spans = {
            index: range(length - n)
            for index, (n, length) in enumerate(self.batch.lengths)
            if length > n
        }
        batch, k, v = self.inputs(spans, ForwardMode.EXTEND)
        if fused:
            self.pool.set_kv_buffer(self.layer, batch.out_cache_loc, k, v)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("NSA_ROCM_INTERPRET", "0")  # which would take too long
            self.backend.init_forward_metadata(batch)
            self.backend.forward(k.new_zeros(len(k), 4 * 64), k, v, self.layer, batch, not fused)

    def last_step(self, mode):
        return self.inputs(
            {
                index: range(length - n, length)
                for index, (n, length) in enumerate(self.batch.lengths)
            },
            mode,
        )

    def run(self, mode, prompts=None, **options):
        batch, k, v = self.last_step(mode)
        batch.mixed_prefill_reqs = prompts
        self.backend.init_forward_metadata(batch)
        return self.backend.forward(
            self.batch.q.flatten(1), k, v, self.layer, batch, **options
        ).unflatten(1, (4, 64))


def selected(batch, requests):
    """What the oracle gives if the single queries of those requests select.

    It takes the draws from the library on a cache of its own, as a chance may round either way.
    """
    config, expected = SparseConfig(**SELECTION), batch.expected()
    batch.sparse, batch.cache = config, batch.cache._with_summaries(config)
    batch.write()
    _, draws = check_sparse(batch)
    for (request, _, token), drawn in zip(generating_queries(batch), draws, strict=True):
        if request in requests:
            k, v = batch.stored(request)
            decode = oracle_sparse.Decode(batch.q[token], k, config)
            expected[token] = decode.attention(v, drawn)
    return expected


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_mixed_batch_on_each_pool(path, monkeypatch, layout):
    batch = Batch(path, [(30, 100), (1, 450), (1, 448), (1, 70)], runs=True)
    served = Served(monkeypatch, batch, layout, SPARSE)
    served.fill()
    oracle.assert_close(served.run(ForwardMode.MIXED, prompts=2), selected(batch, [2]))


def test_the_5d_pool_holds_keys_where_sglang_puts_them(monkeypatch):
    batch = Batch(TORCH, [(70, 70)])
    ours, theirs = (Served(monkeypatch, batch, "vectorized_5d") for _ in range(2))
    ours.run(ForwardMode.EXTEND)
    step, k, v = theirs.last_step(ForwardMode.EXTEND)
    theirs.pool.set_kv_buffer(theirs.layer, step.out_cache_loc, k, v)
    torch.testing.assert_close(
        ours.pool.get_kv_buffer(0), theirs.pool.get_kv_buffer(0), equal_nan=True, atol=0, rtol=0
    )


@pytest.mark.parametrize("layout", ["nhd", "hnd"])
def test_keys_that_sglang_wrote_are_summarised(path, monkeypatch, layout):
    batch = Batch(path, [(1, 600), (1, 300)], runs=True)
    served = Served(monkeypatch, batch, layout, SPARSE)
    served.fill(fused=True)
    oracle.assert_close(served.run(ForwardMode.DECODE), selected(batch, [0, 1]))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_fp8_cache_with_scales(path, monkeypatch, layout):
    if path.name == "interpreter":
        pytest.skip("the interpreter rounds wrongly to fp8")
    fp8 = gpu_of(torch.empty(0, device=path.device).device).fp8_dtypes[0]
    batch = Batch(path, [(9, 100), (1, 450)], runs=True, cache_dtype=fp8, k_scale=0.5, v_scale=0.02)
    served = Served(monkeypatch, batch, layout, SPARSE)
    served.fill()
    oracle.assert_close(served.run(ForwardMode.MIXED, prompts=1), selected(batch, [1]))


def test_window_softcap_and_sinks(path, monkeypatch):
    batch, sinks = Batch(path, [(30, 100), (1, 200)]), torch.arange(4.0, device=path.device)
    served = Served(monkeypatch, batch, settings=SPARSE, sliding_window_size=39, logit_cap=2)
    served.fill()
    expected = batch.expected(window=40, softcap=2, sinks=sinks)
    oracle.assert_close(served.run(ForwardMode.EXTEND, sinks=sinks), expected)


def test_a_graph_captured_on_padding_replays_a_live_batch(path, monkeypatch):
    """Without a GPU, the replay is a second run on the step that was captured."""
    batch = Batch(path, [(1, 448), (1, 70), (1, 300)], runs=True)
    served = Served(monkeypatch, batch, settings=SPARSE)
    backend, (live, *new) = served.backend, served.last_step(ForwardMode.DECODE)
    backend.init_cuda_graph_state(5, 5)
    served.fill()

    def padded(x, value=0):
        return torch.cat([x, x.new_full((5 - len(x), *x.shape[1:]), value)])

    q, k, v = (padded(x) for x in (batch.q.flatten(1), *new))
    one = backend.get_cuda_graph_seq_len_fill_value()
    slots, rows, lengths = (
        padded(live.out_cache_loc[:0]),
        padded(live.req_pool_indices[:0]),
        padded(live.seq_lens[:0], one),
    )
    captured = ForwardBatch(
        ForwardMode.DECODE, 5, slots, rows, lengths, slots, 5, seq_lens_cpu=lengths.cpu()
    )
    backend.init_forward_metadata_out_graph(captured, in_capture=True)
    steps = backend._steps

    def forward():
        backend._steps = steps
        backend.init_forward_metadata_in_graph(captured)
        return backend.forward(q, k, v, served.layer, captured)

    out = forward()
    if path.on_gpu:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = forward()

    slots[:3], rows[:3], lengths[:3] = live.out_cache_loc, live.req_pool_indices, live.seq_lens
    view = dict(req_pool_indices=rows, seq_lens=lengths, seq_lens_cpu=lengths.cpu())
    backend.init_forward_metadata_out_graph(
        SimpleNamespace(batch_size=5, forward_mode=ForwardMode.DECODE, **view)
    )
    if path.on_gpu:
        graph.replay()
    else:
        out = forward()
    oracle.assert_close(out[:3].unflatten(1, (4, 64)), selected(batch, [0, 2]))
    assert out.isfinite().all()


def test_a_running_request_follows_its_pages(monkeypatch):
    """The radix cache points a request at another's equal pages, and hands its own to a third."""
    batch = Batch(TORCH, [(1, 450), (1, 450)], runs=True)
    batch.k[1], batch.v[1] = batch.k[0], batch.v[0]
    served = Served(monkeypatch, batch, settings=SPARSE)
    served.fill()
    served.run(ForwardMode.DECODE)
    for buffer in served.pool.get_kv_buffer(0):
        buffer[served.slots[2, :448]] = torch.nan
    served.slots[2, :448] = served.slots[1, :448]
    oracle.assert_close(served.run(ForwardMode.DECODE), selected(batch, [0, 1]))


class SubclassedPool(MHATokenToKVPool):
    pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"is_cross_attention": True}, "uses cross attention"),
        ({"attn_type": AttentionType.ENCODER_ONLY}, "uses attention to later tokens"),
        ({"attn_type": AttentionType.DECODER_BIDIRECTIONAL}, "uses attention to later tokens"),
        ({"logit_cap": 30, "logit_capping_method": "soft_sign"}, "uses a soft_sign cap"),
        ({"kind": SubclassedPool}, "this is a SubclassedPool"),
    ],
)
def test_what_has_no_translation_is_refused_as_the_backend_is_made(monkeypatch, options, message):
    with pytest.raises(ValueError, match=message):
        Served(monkeypatch, Batch(TORCH, [(1, 1)]), **options)


def test_an_unknown_argument_of_a_layer_is_refused(monkeypatch):
    served = Served(monkeypatch, Batch(TORCH, [(1, 1)]))
    served.run(ForwardMode.DECODE, score_mod=None)
    with pytest.raises(ValueError, match="uses score_mod"):
        served.run(ForwardMode.DECODE, score_mod=abs)


def test_a_layer_in_a_pool_that_forgets_must_have_a_window():
    check_layer(RadixAttention(4, 64, 1.0, 2, 0, sliding_window_size=39), "swa")
    with pytest.raises(ValueError, match="a window that its layers do not state"):
        check_layer(RadixAttention(4, 64, 1.0, 2, 0), "swa")


def test_a_warm_up_may_have_more_requests_than_the_pool(monkeypatch):
    served = Served(monkeypatch, Batch(TORCH, [(1, 1)]))
    rows = torch.zeros(9, dtype=torch.int64)
    batch = ForwardBatch(
        ForwardMode.DECODE, 9, rows, rows, rows + 1, rows, 9, seq_lens_cpu=rows + 1
    )
    served.backend.init_forward_metadata(batch)
    ones = torch.ones(9, 2, 64)
    assert served.backend.forward(torch.ones(9, 256), ones, ones, served.layer, batch).eq(1).all()
