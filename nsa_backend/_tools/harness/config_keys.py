"""The keys of all launch configs, and for each key a small case that launches it."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import torch

from nsa_backend._core.batch import GENERATING_LEN
from nsa_backend._methods.dsa import DsaConfig
from nsa_backend._methods.infllm import InfLLMConfig
from nsa_backend._methods.mla import MlaConfig
from nsa_backend._methods.nsa import NSAConfig
from nsa_backend._methods.sketch import SparseConfig
from nsa_backend._methods.trained import WIDEST_TRAINED_HEAD
from nsa_backend._triton.stages.dequantize import min_queries
from nsa_kernels.common.gpus import Gpu, overriding
from nsa_kernels.common.kernel_config import ConfigKey, KernelConfig, Shape
from nsa_kernels.configs.shipped import AMD_WIDTHS, SHORT_ROWS, row_choices, shipped_config
from nsa_kernels.variants import TOTALS, VARIANTS, Variant

from . import offline
from .cases import Case
from .launches import RecordedLaunch
from .layers import ServedLayer, serving_launches

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}
"""The caches that the tools cover, and the dtype of their queries."""

EVERY_OPTION = ["window", "softcap", "alibi_sqrt", "sinks", "spans"]
"""The largest set of options that one layer can have."""

_WINDOW, _ROPE_DIM = 4096, 64
_DECODE_GROUPS = 4, 8
_SELECTION = SparseConfig(budget=1024, exact_below=0)
_CASE_FIELDS: dict[str, dict[str, Any]] = {
    "exact": {},
    "sketch": {"sparse": _SELECTION},
    "nsa": {"sparse": NSAConfig()},
    "infllm": {"sparse": InfLLMConfig(topk=8, init_blocks=1, window_size=256, dense_len=0)},
    "given": {"chosen": 8},
}
"""What makes a `Case` run each method of the variant table."""


def config_keys_of(gpu: Gpu, dim: int, dtype: str, variants: Iterable[str]) -> list[ConfigKey]:
    """Every key of these variants, for one head size and one cache dtype."""
    shape = Shape(dim, dim, query_bytes=2, cache_bytes=1 if dtype == "fp8" else 2)
    return [
        ConfigKey(name, shape, rows)
        for name in variants
        if dim <= WIDEST_TRAINED_HEAD or not VARIANTS[name].trained
        for rows in row_choices(gpu, name, shape)
    ]


def _worth_compiling(variant: Variant, dim: int, dtype: str) -> bool:
    """Whether to cover a variant at this head size and dtype. Heads of 128 get the most dtypes."""
    if dim != 128 and not variant.by_width:
        return False
    if variant.name == "packed_write":  # `doctor` and `inspect --model` cover that format
        return False
    if variant.for_mla:
        return dim in variant.widths and (dtype == "bf16" or variant.reads == "latents")
    if variant.on_fp8_copy:
        return dtype == "fp8"
    if dtype == "bf16" or not variant.typed:
        return dtype == "bf16"
    if dtype == "fp8" and variant.reads in ("mean_kv", "mean_k"):  # such a cache's means are fp16
        return dim == 128 and not variant.borrows
    if variant.kernel in (*TOTALS, "sparse_decode"):  # bf16's longer code covers fp16
        return dim == 128 or dtype == "fp8"
    if variant.reads == "sketches":  # these are the same in any cache
        return dim == 128
    return dim == 128 or dtype == "fp8" or not variant.borrows  # bf16's longer code covers fp16


def shipped_config_keys(gpu: Gpu) -> list[tuple[ConfigKey, str]]:
    """Keys for each config of the AMD table, with each cache dtype that can change its code."""
    found = []
    for dim, dtype in product(AMD_WIDTHS, DTYPES):
        names = [name for name, row in VARIANTS.items() if _worth_compiling(row, dim, dtype)]
        found += [(key, dtype) for key in config_keys_of(gpu, dim, dtype, names)]
    return found


def name_of(key: ConfigKey, dtype: str, options: Sequence[str] = ()) -> str:
    """The name of a row in a report, such as decode-h128-bf16-r16+window."""
    variant, (key_dim, value_dim, *_), rows = key
    head = f"h{key_dim}" if key_dim == value_dim else f"h{key_dim}v{value_dim}"
    return "+".join([f"{variant}-{head}-{dtype}" + (f"-r{rows}" if rows else ""), *options])


def _mla_case(key: ConfigKey, dtype: str) -> Case:
    size, name = key.shape.key_dim, name_of(key, dtype)
    options: dict[str, Any] = dict(fp8=dtype == "fp8", dtype=DTYPES[dtype], far=True)
    if key.variant == "mla_prefill":
        options |= dict(head_dim=192 if size == 128 else size, v_head_dim=size)
        return Case(name, ((300, 1500),), 4, 4, sparse=MlaConfig(absorbed=False), **options)
    options |= dict(kv_heads=1, head_dim=size + _ROPE_DIM, v_head_dim=size, sparse=MlaConfig())
    case = Case(name, ((1, 19001), (1, 1100), (1, 2051)), key.rows or 16, **options)
    if key.variant == "mla_shared":
        return replace(case, lengths=((1, 66001), (1, 65600)) * 3, shared=65536)
    return case if key.variant == "mla" else replace(case, sparse=DsaConfig())


def case_for(key: ConfigKey, dtype: str) -> Case:
    """A small ragged batch in a large cache, which launches the key's variant with no other key."""
    variant, group, queries = VARIANTS[key.variant], 4, 1
    if variant.for_mla:
        return _mla_case(key, dtype)
    # Whether the case is one long prompt.
    tall = variant.prefill_only or (variant.reads is not None and not key.rows)
    if variant.trained:
        group, tall = 16, key.rows != SHORT_ROWS and variant.kernel != "choose"
    elif variant.rows == "group":
        group, queries = key.rows // 4, 4
    elif key.rows > 16:
        group, queries = key.rows // GENERATING_LEN, GENERATING_LEN
    case = Case(
        name_of(key, dtype),
        ((queries, 19001 if variant.trained else 9001), (1, 1100), (queries, 2051)),
        heads=8 * group,
        head_dim=key.shape.key_dim,
        fp8=dtype == "fp8",
        dtype=DTYPES[dtype],
        far=True,
        v_head_dim=key.shape.value_dim,
        invariant=key.variant == "invariant",
        **_CASE_FIELDS[variant.methods[0]],
    )
    if key.variant == "shared":
        return replace(case, lengths=((1, 9001), (4, 8300), (1, 8193), (2, 8500)), shared=8192)
    if variant.on_fp8_copy:
        return replace(case, lengths=((min_queries(group) + 9, 1500),))
    if case.sparse and variant.prefill_only:
        case = replace(case, sparse=replace(_SELECTION, prefill=True, prefill_budget=128))
    return replace(case, lengths=((300, 1500),)) if tall else case


def cases_for(key: ConfigKey, dtype: str) -> list[Case]:
    """`case_for`, and for the draw also plain decode, whose loop is other code than a full tile's.

    There a query takes several columns for each head. Such a case's name ends in its GQA group.
    """
    full = case_for(key, dtype)
    if VARIANTS[key.variant].rows != "group":
        return [full]
    lengths = tuple((1, context) for _, context in full.lengths)
    plain = [
        replace(full, name=f"{full.name}-g{group}", lengths=lengths, heads=group * full.kv_heads)
        for group in _DECODE_GROUPS
    ]
    return [full, *plain]


def options_for(key: ConfigKey, options: Sequence[str]) -> list[str]:
    """Those of a layer's `options` that can change the code for this key."""
    return [name for name in options if name in VARIANTS[key.variant].options]


def launch_for(
    gpu: Gpu,
    key: ConfigKey,
    dtype: str,
    options: Collection[str] = (),
    config: KernelConfig | None = None,
    case: Case | None = None,
) -> RecordedLaunch:
    """Record a key's launch in a layer with `options`, on `config` or else the shipped config.

    `case` is one of `cases_for`, by default the first.
    """
    case, configs = case or case_for(key, dtype), {key: config or shipped_config(gpu, key)}
    if not options:
        return offline.launches_of(offline.Job(gpu, case, key.variant, configs))[0]
    settings: dict[str, Any] = {name: _WINDOW if name == "window" else True for name in options}
    spec = ServedLayer(
        case.heads,
        case.kv_heads,
        dims=key.shape[:2],
        dtype=case.dtype,
        fp8=case.fp8,
        max_decode_len=min(case.max_query_len, GENERATING_LEN),
        summaries=case.sparse,
        selects=case.sparse is not None,
        invariant=case.invariant,
        **settings,
    )
    with overriding(configs=configs):
        return next(launch for launch in serving_launches(gpu, spec) if launch.key == key)
