"""Every row of the AMD table runs in the emulator, and gives the float64 oracle's result.

Its name keeps this file out of `./run test`: `./run emulate` runs it. Rows share cases where they
can, and each case runs once in a process.
"""

from contextlib import nullcontext
from functools import cache
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from amd.test_emulated_methods import fp8, run_step
from conftest import Path
from methods.test_mla import check_expanded, sharing
from methods.test_sparse import SMALL, check_sparse
from methods.test_sparse_prefill import SMALL as PROMPTS
from methods.test_sparse_prefill import check_prompts
from methods.test_trained import check_trained
from nsa_backend import NSAConfig
from nsa_backend._triton.stages import cascade
from nsa_kernels.common import gpus
from nsa_kernels.configs.shipped import QUERY_BLOCK_ROWS, SHORT_ROWS, amd_table, table_key
from nsa_kernels.variants import VARIANTS
from support import oracle
from support.emulator.device import emulating
from support.far import FarBatch
from support.given import check_given_blocks
from support.latents import DsaBatch, LatentBatch

pytestmark = pytest.mark.compiles

VERIFYING = [(8, 1400), (1, 130)]
"""With 8 queries, the GQA group sets the rows of a decode tile."""


def prefill(batch, rows):
    batch([(150, 620)], (4, 2)).check()


def invariant(batch, rows):
    batch = batch([(70, 300), (1, 130)], (4, 2))
    oracle.assert_close(run_step(batch, batch_invariant=True), batch.expected())


def decode(batch, rows):
    batch(VERIFYING, (rows // 4, 2)).check()


def sparse_decode(batch, rows):
    check_sparse(batch([*VERIFYING, (1, 4200)], (rows // 8, 1), sparse=SMALL))


def sparse_prefill(batch, rows):
    check_prompts(batch([(140, 3300)], (2, 1), sparse=PROMPTS, runs=True))


def nsa(batch, rows):
    """Long runs have no window here, since it would only repeat a config of prefill."""
    queries, window = (1, 600) if rows == SHORT_ROWS else (22, 0)
    check_trained(batch([(queries, 6500)], (16, 1), sparse=NSAConfig(16, 32, window), runs=True))


def given_blocks(batch, rows):
    check_given_blocks(batch([(9, 323)], (16, 1)), block=32)


def mla(batch, rows):
    batch.latents(LatentBatch, [(1, 700), (1, 130)], heads=rows).check()


def mla_shared(batch, rows):
    with mock.patch.object(cascade, "_SPARED_PER_UNIT", 16):
        batch.latents(sharing, heads=2).check()


def mla_prefill(batch, rows):
    check_expanded(batch([(140, 400)], (1, 1)))


def dsa(batch, rows):
    sizes = dict(heads=rows, index_heads=64, index_dim=128)
    batch.latents(DsaBatch, [(2, 500), (1, 20)], 48, **sizes).check()


def check_for(variant):
    """The function above that launches a variant: by its first method, and its kind of step."""
    for check in invariant, mla_shared, mla_prefill:
        if variant.name == check.__name__:
            return check
    checks = {
        "exact": prefill if variant.prefill_only else decode,
        "sketch": sparse_prefill if variant.prefill_only else sparse_decode,
        "nsa": nsa,
        "given": given_blocks,
        "mla": mla,
        "dsa": dsa,
    }
    return checks[variant.methods[0]]


class Case(NamedTuple):
    arch: str
    check: object  # a result of check_for
    dim: int
    in_fp8: bool
    rows: int


def case_for(arch, key):
    name, dim, cache_bytes, rows = key
    variant = VARIANTS[name]
    if variant.reads and not rows:
        rows = QUERY_BLOCK_ROWS  # these configs are for long runs of queries
    return Case(arch, check_for(variant), dim or 128, cache_bytes == 1, rows or SHORT_ROWS)


@cache
def rows_at_work_in(case):
    """Run and check the case. Gives the key and the config of each launch that did some work."""
    target = Path(case.arch, "cpu", torch.bfloat16)

    def batch(lengths, heads, **options):
        """PyTorch fills the cache, which is quicker, unless the case is for a kernel that does."""
        fills = case.rows == SHORT_ROWS and not case.in_fp8
        with nullcontext() if fills else gpus.overriding(gpu=None, launch=None):
            return FarBatch(target, lengths, heads, case.dim, **options, **cache_options)

    def latents(make, *arguments, **options):
        return make(target, *arguments, rank=512, fp8=cache_options.get("cache_dtype"), **options)

    batch.latents = latents
    with emulating(case.arch, units=1) as runs:
        cache_options = fp8(target) if case.in_fp8 else {}
        case.check(batch, case.rows)
    return {(table_key(run.launch.key), run.launch.config) for run in runs if run.did_work}


def name_of(row):
    """Such as gfx942-decode-h128-fp8-r16."""
    arch, (variant, dim, cache_bytes, rows) = row
    dtype = ["", "fp8", "bf16"][cache_bytes]
    parts = [arch, variant, dim and f"h{dim}", dtype, rows and f"r{rows}"]
    return "-".join(filter(None, parts))


@pytest.mark.parametrize("row", amd_table(), ids=name_of)
def test_row(row):
    arch, key = row
    assert (key, amd_table()[row]) in rows_at_work_in(case_for(arch, key))
