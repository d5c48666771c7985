"""Every launch that has a config, and a piece of work that makes it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import torch

from nsa_kernels.configs import AMD_WIDTHS, decode_rows, scan_rows
from nsa_kernels.gpus import Gpu
from nsa_kernels.tiles import ATTENTION_ROLES, Need, Shape

from .._config import SparseConfig
from .._step import GENERATING_LEN
from .cases import Case

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}
"""The caches that the tools cover, and the dtype of their queries."""

SPARSE_ROLES = ("selection", "scan", "summarise", "topk")
_SELECTION = SparseConfig(budget=1024, exact_below=0)


def needs_of(gpu: Gpu, dim: int, dtype: str, roles: Sequence[str]) -> list[Need]:
    shape = Shape(dim, dim, 2, 1 if dtype == "fp8" else 2)
    heights = dict.fromkeys(["decode", "selection"], decode_rows(shape)) | {"scan": scan_rows(gpu)}
    return [Need(role, shape, rows) for role in roles for rows in heights.get(role, [0])]


def shipped_needs(gpu: Gpu) -> list[tuple[Need, str]]:
    """Each config of the AMD table, with each cache dtype that can change its code."""
    found = []
    for dim, dtype in product(AMD_WIDTHS, DTYPES):
        roles = [*ATTENTION_ROLES, "scan", "summarise"]
        if dim == 128:  # the others have one config for all heads
            roles += ["write", "merge"] + (["topk", "plan"] if dtype == "bf16" else [])
        found += [(need, dtype) for need in needs_of(gpu, dim, dtype, roles)]
    return found


def dtypes_of(need: Need) -> tuple[str, ...]:
    return ("fp8",) if need.shape.cache_bytes == 1 else ("bf16", "fp16")


def name_of(need: Need, dtype: str) -> str:
    role, (key_dim, value_dim, *_), rows = need
    head = f"h{key_dim}" if key_dim == value_dim else f"h{key_dim}v{value_dim}"
    return f"{role}-{head}-{dtype}" + (f"-r{rows}" if rows else "")


def case_for(need: Need, dtype: str) -> Case:
    """A small ragged batch in a large cache, whose only attention launch is of that need."""
    group, queries = 4, 1
    if need.role == "scan":
        group = 4 if need.rows == 8 else need.rows
    elif need.rows > 16:
        group, queries = need.rows // GENERATING_LEN, GENERATING_LEN
    case = Case(
        name_of(need, dtype),
        ((queries, 9001), (1, 1100), (queries, 2051)),
        heads=8 * group,
        head_dim=need.shape.key_dim,
        sparse=_SELECTION if need.role in SPARSE_ROLES else None,
        fp8=dtype == "fp8",
        dtype=DTYPES[dtype],
        far=True,
        v_head_dim=need.shape.value_dim,
        invariant=need.role == "invariant",
    )
    return replace(case, lengths=((300, 1500),)) if need.role in ("prefill", "invariant") else case
