"""`Layer`: one attention layer of a served model, and all that an engine's adapter drives.

For each step, an adapter wraps its `BatchMetadata` in a `PlanCache`. For each layer, it then calls
`Layer.write` and `Layer.attend`, which asks the layer's `Method` for a plan and runs it.
"""

import weakref
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import torch

from nsa_backend._core.arguments import is_capturing
from nsa_backend._core.batch import MAX_CONTEXT, BatchMetadata
from nsa_backend._core.cache import PagedKVCache
from nsa_backend._core.cache_view import CacheView
from nsa_backend._core.latent_cache import LatentCache
from nsa_backend._core.layer_spec import LayerSpec, Limits
from nsa_backend._core.method import Method, Plan
from nsa_backend._methods.exact import EXACT
from nsa_backend._methods.paths import compiles_kernels, store
from nsa_backend._triton.replay import Replays
from nsa_backend._triton.stages.decode import turn_steps
from nsa_kernels.common.gpus import Gpu, gpu_of
from nsa_kernels.common.launch import constant
from nsa_kernels.common.score_mod import ScoreMod
from nsa_kernels.variants import PROMPT_END_LEN, WARM_UP_STEPS


def make_score_mod(
    scale: float,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    alibi_sqrt: bool = False,
) -> ScoreMod:
    """Build the score modifiers. A softcap of 0 turns capping off."""
    cap = float(softcap) if softcap else None
    return ScoreMod(float(scale), cap, alibi_slopes, sinks, constant(alibi_sqrt))


def warm_up_steps(gpu: Gpu, spec: LayerSpec, method: Method) -> list[tuple[int, int, int]]:
    """The requests, `max_query_len` and `max_seq_len` of a step of each kind."""
    steps = [(*step, MAX_CONTEXT) for step in (*WARM_UP_STEPS, *turn_steps(gpu, spec))]
    prompts = [step for step in WARM_UP_STEPS if step.max_query_len >= PROMPT_END_LEN]
    return steps + [(*step, length - 1) for length in method.thresholds for step in prompts]


class _SharedPlan(NamedTuple):
    owner: "Layer"  # the layer that made the plan
    plan: Plan
    replays: Replays


class PlanCache:
    """One step's batch, and the plans that its layers share: one for each kind of layer."""

    def __init__(self, batch: BatchMetadata) -> None:
        self.batch = batch
        self._plans: dict[Hashable, _SharedPlan] = {}

    def plan_for(self, layer: "Layer", spec: LayerSpec, tokens: int) -> _SharedPlan:
        """The plan that layers of this kind share. The first of them to ask owns it.

        The owner plans again at each call. An engine runs a batch once and then captures it in a
        CUDA graph, and the graph must hold the scheduler kernel too, to plan for live lengths.
        """
        kind = spec, tokens, layer.method
        shared = self._plans.get(kind)
        if shared is None or shared.owner is layer:
            plan = layer.plan(self.batch, spec, tokens)
            shared = self._plans[kind] = _SharedPlan(layer, plan, Replays())
        return shared


class Layer:
    """Writes a layer's cache and attends over it, by any method.

    Args:
        device: Where to keep `sparse_count`, which holds the method's counters.
        window: The keys that a query sees, its own included.
        spans_in_window: Whether the window also cuts the start of an image span.
    """

    def __init__(
        self,
        score_mod: ScoreMod,
        device: torch.device | str,
        method: Method = EXACT,
        window: int | None = None,
        spans_in_window: bool = False,
    ) -> None:
        method.check_layer(score_mod)
        self.score_mod, self.method = score_mod, method
        self.window, self.spans_in_window = window, spans_in_window
        self.sparse_count, self.kv_heads = None, 1  # the second is known from the first call
        if method.selects:
            self.sparse_count = torch.zeros(len(method.counters), dtype=torch.int64, device=device)
        self._warm_for: dict[Hashable, object] = {}  # the cache, for each kind of batch

    @staticmethod
    def write(cache: PagedKVCache, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> None:
        """Store new keys and values, and summarise the blocks that they complete.

        The cache says which summaries it keeps. An exact layer's cache may have some, for a later
        layer that shares it.
        """
        store(cache, k, v, slots)

    @staticmethod
    def summarise(cache: PagedKVCache, slots: torch.Tensor) -> None:
        """Summarise the blocks that end in `slots`, whose keys the engine has stored itself."""
        cache._method.summarise(cache._view, slots)

    def attend(
        self,
        out: torch.Tensor,
        q: torch.Tensor,
        cache: PagedKVCache | LatentCache,
        plans: PlanCache,
        **inputs: torch.Tensor,
    ) -> None:
        """Attend with q [tokens, heads, head_dim] into `out`, given the method's `inputs`."""
        view = cache._view
        spec = LayerSpec.of(q, view, self.window, self.spans_in_window)
        shared, self.kv_heads = plans.plan_for(self, spec, len(q)), spec.kv_heads
        self._warm_up(out, q, view, plans.batch, spec, inputs)
        arguments = out, q, view, self.score_mod, self.sparse_count
        shared.replays.run(shared.plan.run, arguments, self.method, q.device, **inputs)

    def attend_uncached(
        self,
        out: torch.Tensor,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        batch: BatchMetadata,
    ) -> None:
        """Attend among each request's own tokens, as an encoder does."""
        batch = batch._replace(block_table=None, seq_lens=batch.query_start.diff())
        self.attend(out, q, PagedKVCache(k[:, None], v[:, None]), PlanCache(batch))

    def reserve_workspace(self, device: torch.device, spec: LayerSpec, limits: Limits) -> None:
        """Allocate and free the largest workspace of a call, for an engine's memory profiler."""
        if compiles_kernels(device):
            gpu = gpu_of(device)
            size = max(each.workspace_bytes(gpu, spec, limits) for each in (self.method, EXACT))
            torch.empty(size, dtype=torch.int8, device=device)

    def plan(self, batch: BatchMetadata, spec: LayerSpec, tokens: int) -> Plan:
        if batch.exact:
            return EXACT.plan(batch, spec, tokens)
        if self.method.selects and batch.causal is not True:
            raise ValueError("non-causal attention cannot select blocks")
        if self.method.selects and batch.batch_invariant:
            raise ValueError("batch-invariant attention cannot select blocks")
        if is_capturing(batch.seq_lens):  # the graph will replay on other lengths
            batch = batch._replace(max_seq_len=MAX_CONTEXT)
        return self.method.plan(batch, spec, tokens)

    def _warm_up(
        self,
        out: torch.Tensor,
        q: torch.Tensor,
        cache: CacheView,
        batch: BatchMetadata,
        spec: LayerSpec,
        inputs: dict[str, torch.Tensor],
    ) -> None:
        """Compile all that a step can launch on this cache, by running empty steps."""
        identity = "uncached" if batch.block_table is None else weakref.ref(cache)
        kind = batch.exact, batch.max_decode_len
        if identity == self._warm_for.get(kind) or not compiles_kernels(q.device):
            return
        if is_capturing(q):
            return
        self._warm_for[kind] = identity
        zeros = batch.seq_lens.new_zeros(3)
        for requests, longest, bound in warm_up_steps(gpu_of(q.device), spec, self.method):
            starts, lengths = zeros[: requests + 1], zeros[:requests]
            empty = batch._replace(
                query_start=starts, seq_lens=lengths, max_query_len=longest, max_seq_len=bound
            )
            if batch.is_decode is not None:
                empty = empty._replace(is_decode=zeros.bool())
            if batch.force_exact is not None:
                empty = empty._replace(force_exact=zeros.bool())
            rows = slice(requests * longest)  # only a step of few tokens is sure to split its keys
            plan = self.plan(empty, spec, len(q[rows]))
            plan.run(out[rows], q[rows], cache, self.score_mod, self.sparse_count, **inputs)


def read_counters(layers: Iterable[Layer]) -> dict[Layer, dict[str, int]]:
    """The counters of those layers that select, in one copy from the device."""
    tensors = {layer: layer.sparse_count for layer in layers if layer.sparse_count is not None}
    counts = iter(torch.cat(list(tensors.values())).tolist() if tensors else ())
    return {layer: {name: next(counts) for name in layer.method.counters} for layer in tensors}


def selection_stats(layers: Iterable[Layer]) -> dict[str, int]:
    """Sum up the layers' counters. `docs/sparse.md` defines the keys."""
    counters = {layer: Counter(count) for layer, count in read_counters(layers).items()}
    counts = counters.values()
    eligible = (count["sparse_queries"] + count["kept_exact_queries"] for count in counts)
    skipped = "decode_skipped_keys", "prefill_skipped_keys"
    return {
        "sparse_layers": len(counts),
        "sparse_queries": min((count["sparse_queries"] for count in counts), default=0),
        "eligible_queries": min(eligible, default=0),
        "sparse_heads": sum(count["sparse_heads"] for count in counts),
        "sharing_queries": max((count["sharing_queries"] for count in counts), default=0),
        **{name: sum(count[name] for count in counts) for name in skipped},
        **{
            name: sum(count[name] * layer.kv_heads for layer, count in counters.items())
            for name in ("decode_keys", "prefill_keys")
        },
    }
