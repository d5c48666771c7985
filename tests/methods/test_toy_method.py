"""A whole method in one file, which `Layer` and vLLM's adapter run with no change to either.

In this toy, a query attends to its own block, and to the one earlier block whose first key matches
it best. docs/code-map.md walks through it.
"""

from dataclasses import dataclass

import pytest
import torch

from nsa_backend import PagedKVCache
from nsa_backend._core.method import CheckpointMethod, method_of
from nsa_backend._core.summary import SummaryFormat
from nsa_backend._methods.given import Given, GivenConfig
from nsa_backend._serving import Layer, PlanCache, make_score_mod, start_up_lines
from nsa_vllm._backend import NSARocmBackend
from nsa_vllm._settings import settings_of
from support import oracle
from support.batches import Batch, poisoned
from support.vllm_layers import SPEC, attention, batch_of, builder_for, current_config


@dataclass(frozen=True)
class ToyConfig:
    block: int


class FirstKey(SummaryFormat):
    """A block's summary is its first key, in float32."""

    def dtype(self, cache_dtype):
        return torch.float32

    def elements(self, dims):
        return dims[0]


class Toy(CheckpointMethod, config=ToyConfig):
    name = "toy"

    @classmethod
    def recognises(cls, checkpoint):
        return hasattr(checkpoint, "toy_block")

    @classmethod
    def from_checkpoint(cls, checkpoint, settings):
        return cls(ToyConfig(checkpoint.toy_block))

    @property
    def summary(self):
        return FirstKey(self.config.block)

    def summarise(self, cache, slots):
        block = self.config.block
        first = slots[(slots >= 0) & (slots % block == block - 1)] - (block - 1)
        page, token = first // cache.page_size, first % cache.page_size
        keys = cache.keys[page, token].flatten(1, 2).flatten(2)
        cache.summary_rows[page, token // block] = keys.float()

    def plan(self, batch, layer, tokens):
        given = Given(GivenConfig(self.config.block, count=2))
        return ToyPlan(batch, self.config.block, given.plan(batch, layer, tokens))


@dataclass
class ToyPlan:
    """Selects in PyTorch, and leaves attention over the selected blocks to the `Given` method."""

    batch: object
    block: int
    given: object

    def run(self, out, q, cache, score_mod, sparse_count=None):
        chosen = torch.full((len(q), cache.kv_heads, 2), -1, device=q.device)
        starts = self.batch.query_start.tolist()
        for request, length in enumerate(self.batch.seq_lens.tolist()):
            first_keys = cache.summary_rows[self.batch.block_table[request]].flatten(0, 1)
            for token in range(starts[request], starts[request + 1]):
                own = (length - starts[request + 1] + token) // self.block
                group = q[token].float().unflatten(0, (cache.kv_heads, -1)).sum(1)
                chosen[token, :, 0] = own
                if own > 0:
                    chosen[token, :, 1] = (first_keys[:own] * group).sum(-1).argmax(0)
        if sparse_count is not None:
            sparse_count += (chosen[:, 0, 1] >= 0).sum()
        self.given.run(out, q, cache, score_mod, block_indices=chosen)


def expected(q, k, v, block):
    """The toy's definition, for the last positions of one request."""
    own = torch.arange(len(k) - len(q), len(k), device=q.device)[:, None, None] // block
    of_key = torch.arange(len(k), device=q.device) // block
    groups = q.double().unflatten(1, (k.shape[1], -1))
    scores = torch.einsum("nhgd,bhd->nhb", groups, k[::block].double())
    best = scores.masked_fill(of_key[::block] >= own, -torch.inf).argmax(-1, keepdim=True)
    return oracle.attention(q, k, v, keep=(of_key == own) | (of_key == best))


def test_it_runs_through_a_layer(path):
    batch = Batch(path, [(1, 300), (5, 34)])
    method = method_of(ToyConfig(32))
    cache = PagedKVCache.allocate(
        batch.cache.pages, 64, 2, 64, path.dtype, path.device, method.config
    )
    layer = Layer(make_score_mod(64**-0.5), path.device, method)
    for request, (k, v) in enumerate(zip(batch.k, batch.v, strict=True)):
        layer.write(cache, k, v, batch.slots(request))
    out = poisoned(batch.q.shape, path.dtype, path.device)
    layer.attend(out, batch.q, cache, PlanCache(batch.metadata()))

    each = [expected(batch.queries(n), batch.k[n], batch.v[n], 32) for n in range(2)]
    oracle.assert_close(out, torch.cat(each))
    assert layer.sparse_count == 1 + 2  # the others are in their first block


@pytest.fixture
def config(monkeypatch):
    with current_config(monkeypatch, settings={}, toy_block=32) as config:
        yield config


def test_it_runs_through_the_vllm_adapter(config):
    layer = attention("model.layers.0.attn")
    assert "ToyConfig(block=32)" in start_up_lines(settings_of(config), torch.device("cpu"))[0]
    width = NSARocmBackend.customize_spec(SPEC).state_content_bytes // 4
    assert width == 2 * 64 + 64 // 32  # K, V and a token's share of a summary

    torch.manual_seed(0)
    q, (k, v) = torch.randn(3, 4, 64), torch.randn(2, 500, 2, 64)
    pool, out = torch.full((8, 2, 64, width), torch.nan), torch.empty_like(q)
    metadata = builder_for(config, layer).build(0, batch_of((3, 500)))
    layer.impl.do_kv_cache_update(layer, k, v, pool, torch.arange(500))
    layer.impl.forward(layer, q, k, v, pool, metadata, out)
    oracle.assert_close(out, expected(q, k, v, 32))


def test_a_config_with_no_method_raises():
    @dataclass(frozen=True)
    class Unknown:
        pass

    for use in method_of, lambda sparse: PagedKVCache.allocate(1, 64, 1, 64, sparse=sparse):
        with pytest.raises(TypeError, match="not Unknown"):
            use(Unknown())
