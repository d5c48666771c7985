"""The backend: SGLang's attention layers, translated into the library's `Layer`."""

from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import RadixAttention

from nsa_backend import PagedKVCache
from nsa_backend._serving import (
    BatchMetadata,
    Layer,
    Method,
    ServerConfig,
    check_runnable,
    ignored_settings,
    make_score_mod,
    refuse_options,
    start_up_lines,
)

from . import _pool
from ._arrivals import ARRIVALS
from ._batch import Batches, PoolStep
from ._exact_requests import EXACT_ROWS
from ._metrics import PUBLISHER
from ._other_stores import check_other_backend, limit_fused_store
from ._patches import install_patches
from ._support import check_layer, check_sglang, server_config


def _window(layer: RadixAttention) -> int | None:
    """The window's length with the query's own token, which SGLang does not count."""
    return layer.sliding_window_size + 1 if layer.sliding_window_size > 0 else None


class NSARocmBackend(AttentionBackend):
    """One object serves all of a model's layers.

    In each step SGLang calls the two `init_forward_metadata` methods, of which a CUDA graph holds
    only the second, and then `forward_extend` or `forward_decode` for each layer.
    """

    requires_eager_metadata = True  # how much of each table is filled depends on the batch
    extend_dummy_seqs_capped_by_req_pool = True

    def __init__(self, runner: Any, drafted: int = 0) -> None:
        """`drafted` counts the tokens that a draft has added by this step, its own included."""
        check_sglang()
        install_patches("always")
        if runner.is_draft_worker:
            install_patches("draft model")
        self._runner, self._drafted = runner, drafted
        self._config = ServerConfig() if runner.is_draft_worker else self._start_target()
        # SGLang's own code reads these from any backend.
        self.token_to_kv_pool, self.runner_ids = runner.token_to_kv_pool, runner.runner_ids
        self.req_to_token_pool = runner.req_to_token_pool

        self._batches = self._make_batches(len(self.req_to_token_pool.req_to_token))
        self._steps: dict[str, BatchMetadata] = {}
        self.forward_metadata: dict[str, PoolStep] | None = None
        self._layers: dict[tuple[RadixAttention, int], Layer] = {}
        self._caches: dict[int, PagedKVCache] = {}
        # Now, so that a refusal comes first. Layers that are no submodule wait until they run.
        stored = self.kv_layers.layer_ids()
        for module in runner.model.modules():
            if isinstance(module, RadixAttention) and module.layer_id in stored:
                self._admit(module)
        if self._config.method.summary is not None:
            ARRIVALS.watch(self.kv_layers, self.token_to_kv_pool.start_layer, self._caches)

    def _start_target(self) -> ServerConfig:
        """Read the settings and set this process up for them. A draft model has none."""
        config = EXACT_ROWS.config = server_config(self._runner.model_config)
        PUBLISHER.start(config)
        if config.approximates:
            install_patches("approximation")
        if config.method.summary is not None:
            install_patches("summaries")
            if not _pool.room_is_reserved:
                raise RuntimeError("SGLang sized its pool without asking nsa_rocm about summaries")
        if self._runner.spec_algorithm.is_ngram():
            install_patches("n-grams")
        for line in start_up_lines(config, torch.device(self._runner.device)):
            _pool.logger.info(line)
        for line in ignored_settings(config):
            _pool.logger.warning(line)
        return config

    def _make_batches(self, requests: int) -> Batches:
        return Batches(self._runner, requests, self._config.method.reads_is_decode)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        if max_bs > self._batches.capacity:
            self._batches = self._make_batches(max_bs)

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        """A padding request's length. It uses slot 0, in the page that SGLang gives to nobody."""
        return 1

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        batches = self._batches
        if forward_batch.batch_size > batches.capacity:  # some warm-ups; graphs keep the old ones
            batches = self._make_batches(forward_batch.batch_size)
        self._steps = batches.load(forward_batch, EXACT_ROWS.latest, self._drafted)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        self.forward_metadata = self._batches.with_slots(self._steps, forward_batch)

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: Any) -> None:
        """Nothing to do: drafts are chains, whose mask is causal whatever their tokens are."""

    def _admit(self, layer: RadixAttention) -> None:
        """Check a layer, and see that other code stores its keys as this backend would."""
        stored = self.kv_layers.layer(layer.layer_id)
        check_layer(layer, stored.route.sub_pool)
        self._cache_for(layer, stored)
        check_other_backend(stored.view, layer)
        limit_fused_store(stored.view, layer)

    def _method_for(self, layer: RadixAttention) -> Method:
        return self._config.method_for(layer.layer_id, _window(layer))

    def _cache_for(self, layer: RadixAttention, stored: Any) -> PagedKVCache:
        """The library's view of a layer's pool. Layers that share keys have one id and view."""
        if (cache := self._caches.get(layer.layer_id)) is None:
            cache = _pool.cache_of(stored, layer)
            check_runnable(self._runner.dtype, cache.dtype, cache.device)
            cache = cache._with_summaries(self._method_for(layer).config)
            self._caches[layer.layer_id] = cache
        return cache

    def _layer_for(
        self, layer: RadixAttention, q: torch.Tensor, sinks: torch.Tensor | None
    ) -> Layer:
        score_mod = make_score_mod(layer.scaling, layer.logit_cap, sinks)
        if (ours := self._layers.get((layer, layer.layer_id))) is None:
            self._admit(layer)
            ours = Layer(score_mod, q.device, self._method_for(layer), _window(layer))
            self._layers[layer, layer.layer_id] = ours
            PUBLISHER.layers.add(ours)
        ours.score_mod = score_mod
        return ours

    @torch.compiler.disable
    def forward_extend(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        layer: RadixAttention,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: torch.Tensor | None = None,
        **unknown: Any,
    ) -> torch.Tensor:
        refuse_options(unknown)
        assert self.forward_metadata is not None
        stored = self.kv_layers.read(layer.layer_id)  # waits for pages on their way from the host
        cache = self._cache_for(layer, stored)
        plans, slots = self.forward_metadata[stored.route.sub_pool]
        q = q.reshape(len(q), layer.tp_q_head_num, layer.qk_head_dim)
        if save_kv_cache and k is not None and v is not None:
            Layer.write(cache, k, v, slots[: len(k)])
        else:  # RoPE may have written the keys
            Layer.summarise(cache, slots[: len(q)])

        shape = len(q), layer.tp_q_head_num, layer.v_head_dim
        given = forward_batch._attn_output  # which SGLang would otherwise copy into
        out = q.new_empty(shape) if given is None else given.view(shape)
        self._layer_for(layer, q, sinks).attend(out, q, cache, plans)
        return out.flatten(1)

    forward_decode = forward_extend
