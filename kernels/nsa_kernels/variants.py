"""The table of kernel variants, which warm-up, `doctor`, `tune`, `inspect` and the tests all read.

A *variant* is a kernel as it is compiled for one job, such as the attention kernel for decode.
Each variant has launch configs of its own. Tuning tables store the names, so none is reused.
"""

from typing import Literal, NamedTuple

PROMPT_END_LEN = 128
"""This many last queries of a prefill chunk are exact, and so is all of a shorter chunk."""


class StepShape(NamedTuple):
    """A kind of engine step. A real one is planned like one of the six below, or like a turn."""

    requests: int
    max_query_len: int


_DECODE, _DECODES = StepShape(1, 1), StepShape(2, 1)
_SHORT_PROMPT, _SHORT_MIXED = StepShape(1, PROMPT_END_LEN), StepShape(2, PROMPT_END_LEN)
_PROMPT, _MIXED = StepShape(1, 1 << 20), StepShape(2, 1 << 20)

SCORE_OPTIONS = ("softcap", "alibi", "alibi_sqrt")
OPTIONS = ("window", *SCORE_OPTIONS, "sinks", "spans")
"""The options of a layer that add work to a kernel's loop."""


class Variant(NamedTuple):
    """One row of the table.

    Attributes:
        kernel: The Triton function's name, less `_kernel`.
        methods: The methods that launch the variant, by `Method.name`. The tools use the first.
        reads: What the loop of matrix products loads, or None if there is no such loop to tune.
            The draw has a second loop, which gathers keys and values.
        rows: How the rows of a tile are chosen:
            "free"         by the config
            "decode"       to hold one request's queries for one GQA group
            "heads"        likewise, for all the heads of latent attention
            "group"        to hold whole GQA groups, of as many of a request's queries as fit
            "branch"       `SHORT_ROWS` for short runs of queries, and by the config for long ones
            "query_block"  `SHORT_ROWS` for short runs, and `QUERY_BLOCK_ROWS` for long ones
        steps: The kinds of step that can launch it. Writing the cache is no part of a step.
        options: The options and kinds of layer that change its code.
        borrows: The variant whose AMD configs it runs on, if it has none of its own.
        tuned: Whether `tune` times it, so that a tuning table may name it.
        typed: Whether the dtypes of the queries and the cache can change its code.
        on_fp8_copy: Whether it is for the 16-bit copy of an fp8 cache, and so for no other cache.
    """

    name: str
    does: str
    kernel: str
    methods: tuple[str, ...]
    reads: Literal["kv", "mean_kv", "mean_k", "sketches", "latents", "index_keys", None] = None
    rows: Literal["free", "decode", "heads", "group", "branch", "query_block"] = "free"
    steps: tuple[StepShape, ...] = (_DECODE, _DECODES, _SHORT_PROMPT, _SHORT_MIXED, _PROMPT, _MIXED)
    options: tuple[str, ...] = ()
    borrows: str | None = None
    tuned: bool = False
    typed: bool = True
    on_fp8_copy: bool = False

    @property
    def trained(self) -> bool:
        """Whether the variant is only for checkpoints that were trained sparse."""
        return self.methods[0] in (*_TRAINED, "given")

    @property
    def for_mla(self) -> bool:
        """Whether the variant is only for multi-head latent attention."""
        return self.methods[0] in _LATENT

    @property
    def widths(self) -> tuple[int, ...]:
        """The head sizes that have AMD configs. Any other takes that of the next one up."""
        if self.for_mla:
            return {"latents": (512,), "kv": (128, 256)}.get(self.reads or "", (128,))
        return (64, 128, 256) if self.trained else (64, 128, 256, 512)

    @property
    def by_width(self) -> bool:
        """Whether each head size has an AMD config of its own, as all that read keys do."""
        return self.reads is not None or self.kernel in ("summarise", "pool", *TOTALS)

    @property
    def prefill_only(self) -> bool:
        """Whether a step of decodes never launches the variant."""
        return bool(self.steps) and _DECODES not in self.steps


TOTALS = "total", "prompt_total"
_DENSE, _TRAINED, _LATENT = ("exact", "sketch"), ("nsa", "infllm"), ("mla", "dsa")
_ALL = (*_DENSE, *_TRAINED, "given", *_LATENT)
_SEVERAL = (_DECODES, _SHORT_MIXED, _MIXED)  # the steps of several requests
_EXACT_OPTIONS = (*OPTIONS, "uncached", "bidirectional", "chunked")
_SPARSE_OPTIONS = (*SCORE_OPTIONS, "sinks", "spans")  # a layer that selects has no window

# fmt: off
VARIANTS = {variant.name: variant for variant in [
    # For checkpoints that were trained with dense attention.
    Variant("prefill", "Exact attention for long runs of queries.",
            kernel="attend", methods=_DENSE, reads="kv",
            steps=(_SHORT_PROMPT, _SHORT_MIXED, _PROMPT, _MIXED), options=_EXACT_OPTIONS,
            tuned=True),
    Variant("widened", "The same, on the 16-bit copy of an fp8 context.",
            kernel="attend", methods=_DENSE, reads="kv", steps=(_PROMPT, _MIXED),
            options=(*_SPARSE_OPTIONS, "bidirectional", "chunked"), borrows="prefill", tuned=True,
            on_fp8_copy=True),
    Variant("invariant", "Batch-invariant attention, which has one loop and no split-KV.",
            kernel="attend", methods=("exact",), reads="kv", options=_EXACT_OPTIONS),
    Variant("decode", "Exact attention for short runs of queries.",
            kernel="attend", methods=_DENSE, reads="kv", rows="decode",
            steps=(_DECODE, *_SEVERAL), options=_EXACT_OPTIONS, tuned=True),
    Variant("shared", "Exact attention to a prefix, for all the short runs that share it.",
            kernel="attend", methods=_DENSE, reads="kv", steps=_SEVERAL, options=SCORE_OPTIONS,
            borrows="prefill", tuned=True),
    Variant("sparse_decode", "Scans the sketches, draws tokens, and attends to them.",
            kernel="sparse_decode", methods=("sketch",), reads="sketches", rows="group",
            options=(*SCORE_OPTIONS, "sinks"), tuned=True),
    Variant("sparse_prefill", "Attention over the blocks that each query block drew.",
            kernel="attend", methods=("sketch",), reads="kv", steps=(_PROMPT, _MIXED),
            options=_SPARSE_OPTIONS, borrows="prefill", tuned=True),
    Variant("prompt_scan", "Weighs the blocks from their sketches, for sparse prefill.",
            kernel="prompt_scan", methods=("sketch",), reads="sketches", steps=(_PROMPT, _MIXED),
            options=SCORE_OPTIONS, tuned=True),

    # For checkpoints that were trained sparse.
    Variant("compressed", "NSA's compressed branch: attention over the blocks' means.",
            kernel="attend", methods=("nsa",), reads="mean_kv", rows="branch", tuned=True),
    Variant("normaliser", "The log-sum-exp over the mean keys, which InfLLM-V2's scores need.",
            kernel="attend", methods=("infllm",), reads="mean_k", rows="branch",
            borrows="compressed", tuned=True),
    Variant("union", "Attention over the union of a query block's blocks, masked for each query.",
            kernel="attend", methods=(*_TRAINED, "given"), reads="kv", rows="query_block",
            tuned=True),
    Variant("window", "NSA's sliding-window branch. On AMD, long runs take prefill's configs.",
            kernel="attend", methods=("nsa",), reads="kv", rows="branch", tuned=True),
    Variant("score", "Scores the blocks from their mean keys.",
            kernel="score", methods=("nsa",), reads="mean_k", rows="query_block", tuned=True),
    Variant("score_pairs", "Scores the blocks from the means of pairs of their quarters.",
            kernel="score", methods=("infllm",), reads="mean_k", rows="query_block",
            borrows="score", tuned=True),

    # For multi-head latent attention (MLA), and DeepSeek's sparse attention (DSA) over it.
    Variant("mla", "Attention of every head to the latents, which are both keys and values.",
            kernel="attend", methods=("mla",), reads="latents", rows="heads", tuned=True),
    Variant("mla_shared", "The same to a prefix, for all the short runs that share it.",
            kernel="attend", methods=("mla",), reads="latents", steps=_SEVERAL, tuned=True),
    Variant("mla_prefill", "Attention to the keys and values that the latents expand into.",
            kernel="attend", methods=("mla",), reads="kv", steps=(), tuned=True, typed=False),
    Variant("dsa", "Attention of every head to the latents of a query's top-k.",
            kernel="attend", methods=("dsa",), reads="latents", rows="heads", tuned=True),
    Variant("index_score", "Scores every key for DSA, from the indexer's cache.",
            kernel="index_score", methods=("dsa",), reads="index_keys", steps=(), typed=False),

    # These have no long loop of matrix products.
    Variant("total", "Estimates each head's softmax denominator, for sparse decode.",
            kernel="total", methods=("sketch",), options=(*SCORE_OPTIONS, "sinks")),
    Variant("prompt_total", "The same for the sampled queries of sparse prefill.",
            kernel="prompt_total", methods=("sketch",), steps=(_PROMPT, _MIXED),
            options=(*SCORE_OPTIONS, "sinks"), borrows="total"),
    Variant("summarise", "Writes the sketch of each block that a step completes.",
            kernel="summarise", methods=("sketch",), steps=()),
    Variant("pool", "Writes the means of each block that a step completes.",
            kernel="pool", methods=_TRAINED, steps=()),
    Variant("prompt_draw", "Draws the blocks by their weights, for sparse prefill.",
            kernel="prompt_draw", methods=("sketch",), steps=(_PROMPT, _MIXED), typed=False),
    Variant("choose", "Takes each query's top-k blocks by the scores from means, and their union.",
            kernel="choose", methods=_TRAINED, typed=False),
    Variant("unite", "Takes the union of the blocks that the caller gave a query block's queries.",
            kernel="unite", methods=("given",), typed=False),
    Variant("token_topk", "Takes each query's top-k keys by the indexer's scores.",
            kernel="token_topk", methods=("dsa",), steps=(), typed=False),
    Variant("token_slots", "Finds those keys' slots in the cache.",
            kernel="token_slots", methods=("dsa",), borrows="plan", typed=False),
    Variant("token_lengths", "Makes each query of DSA a request of its own, for the scheduler.",
            kernel="token_lengths", methods=("dsa",), borrows="plan", typed=False),
    Variant("index_write", "Writes the indexer's new keys into its cache, in fp8.",
            kernel="index_write", methods=("dsa",), steps=(), borrows="write", typed=False),
    Variant("packed_write", "Writes new latents into a cache in the format fp8_ds_mla.",
            kernel="packed_write", methods=("dsa",), steps=(), borrows="write", typed=False),
    Variant("write", "Writes new keys and values into the paged cache.",
            kernel="write", methods=_ALL, steps=()),
    Variant("dequantize", "Copies the fp8 contexts of long runs of queries into 16 bits.",
            kernel="dequantize", methods=_DENSE, steps=(_PROMPT, _MIXED), borrows="write",
            on_fp8_copy=True),
    Variant("place", "Gives each of those contexts its pages in the copy.",
            kernel="place", methods=_DENSE, steps=(_PROMPT, _MIXED), borrows="plan",
            on_fp8_copy=True),
    Variant("prefix", "Finds the prefixes that a step's requests share, from the block table.",
            kernel="prefix", methods=(*_DENSE, "mla"), steps=_SEVERAL, borrows="plan", typed=False),
    Variant("plan", "Schedules a step on the GPU, as work lists with KV splits.",
            kernel="plan", methods=_ALL, typed=False),
    Variant("merge", "Merges the partial results of split-KV.",
            kernel="merge", methods=_ALL),
]}
# fmt: on

RETIRED_VARIANTS = ("scan", "selection", "prompt")
"""Those of top-k from sketches. A tuning table's entries for them are kept, unused."""

WARM_UP_STEPS = tuple(
    sorted({step for row in VARIANTS.values() for step in row.steps}, key=lambda step: step[::-1])
)
"""The empty steps that a layer runs before it serves, to compile every variant. Shortest first."""
