"""A step whose contexts are known to be too short to select has no launch that draws."""

from dataclasses import replace

import pytest
import torch

from conftest import TORCH
from methods.test_sparse import SMALL
from nsa_backend._core.batch import MAX_CONTEXT
from nsa_backend._core.method import method_of
from nsa_backend._serving import Layer, Meter, PlanCache, make_score_mod
from nsa_backend._serving import layer as serving
from nsa_backend._tools.harness.launches import recording
from nsa_kernels.common.gpus import KNOWN_GPUS
from support import oracle
from support.batches import Batch

ALL = replace(SMALL, prefill=True, prefill_budget=512, exact_below=400)
DECODE, PREFILL = {"sparse_decode"}, {"prompt_total", "prompt_scan", "prompt_draw"}


def attend(batch, layer, max_seq_len):
    out, plans = torch.empty_like(batch.q), PlanCache(batch.metadata(max_seq_len=max_seq_len))
    layer.attend(out, batch.q, batch.cache, plans)
    return out


def new_layer(batch):
    return Layer(make_score_mod(batch.cache.head_dim**-0.5), batch.q.device, method_of(ALL))


@pytest.mark.parametrize(
    ("bound", "capturing", "drawing"),
    [
        (399, False, set()),
        (400, False, DECODE),
        (512, False, DECODE),
        (513, False, DECODE | PREFILL),
        (399, True, DECODE | PREFILL),
    ],
)
def test_the_launches_follow_the_bound(monkeypatch, bound, capturing, drawing):
    batch = Batch(replace(TORCH, dtype=torch.float16), [(1, 390), (200, 399)], sparse=ALL)
    with recording(KNOWN_GPUS["gfx942"]) as launches:
        attend(batch, layer := new_layer(batch), bound)  # which warms up
        monkeypatch.setattr(serving, "is_capturing", lambda tensor: capturing)
        launches.clear()
        attend(batch, layer, bound)
    assert {launch.key.variant for launch in launches} & (DECODE | PREFILL) == drawing


@pytest.mark.slow_in_interpreter
@pytest.mark.parametrize("context", [399, 512])
def test_the_bound_changes_neither_the_output_nor_the_counts(kernels, context):
    batch = Batch(kernels, [(1, 390), (150, context)], sparse=ALL)
    counts = []
    for bound in context, MAX_CONTEXT:
        oracle.assert_close(attend(batch, layer := new_layer(batch), bound), batch.expected())
        counts.append(Meter().take([layer]))
    assert counts[0] == counts[1] and counts[0]["prompt_queries"] == 150


@pytest.mark.slow_in_interpreter
def test_a_bound_that_is_too_low_gives_exact_attention(kernels):
    batch = Batch(kernels, [(1, 1500), (130, 700)], sparse=ALL)
    oracle.assert_close(attend(batch, new_layer(batch), 399), batch.expected())
