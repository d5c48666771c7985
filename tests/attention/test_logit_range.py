"""Logits at and past the range in which a fixed shift can stand in for the running maximum."""

from dataclasses import replace

import pytest
import torch

from support import oracle
from support.batches import Batch

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, on overflow


QUERIES = 64  # of 4 heads: too many for a tile of decode


@pytest.fixture
def wide(kernels):
    """The interpreter has no bfloat16, so float32 stands in for its range."""
    return kernels if kernels.on_gpu else replace(kernels, dtype=torch.float32)


def shifted(path, queries, shift, keys=slice(None)):
    """The last head's logits for those `keys` are `shift` higher. The other heads' are not."""
    batch = Batch(path, [(queries, path.size(390, 9000))], heads=(4, 1))
    for x in batch.q, batch.k[0]:  # on a grid, so that their products are exact at any height
        x.mul_(8).round_().div_(8)[..., 0] = 0
    batch.q[:, -1, 0], batch.k[0][keys, :, 0] = 8, shift
    batch.write()
    return batch


@pytest.mark.parametrize("shift", [-110, 0, 90])
def test_a_softmax_ignores_a_common_shift(wide, shift):
    shifted(wide, wide.size(QUERIES, 4500), shift).check()


@pytest.mark.parametrize("shift", [-110, 60, 100, 110, 130])
def test_the_ends_give_no_warning(wide, shift):
    """The shift comes from the first and the last keys, so the loop must find out for itself."""
    queries = wide.size(QUERIES, 4500)
    batch = shifted(wide, queries, shift, slice(130, 190))
    batch.check()
    batch.check(window=len(batch.k[0]) - queries + 1)


@pytest.mark.parametrize("shift", [6, 9, 11, 14, 40])
def test_weights_around_the_largest_float16(kernels, shift):
    shifted(kernels, kernels.size(QUERIES, 4500), shift, slice(130, 190)).check()


@pytest.mark.parametrize("shift", [12, 25, 60, 200])
def test_a_sink_far_above_the_keys_of_the_other_kv_splits(kernels, wide, shift):
    for path in {kernels, wide}:
        shifted(path, QUERIES, shift, slice(0, 1)).check()


def test_the_masked_keys_are_far_above_a_large_sum(wide):
    """Rescaling that sum must not underflow while it still counts."""
    batch = shifted(wide, QUERIES, 103, slice(130, 190))
    batch.k[0][-QUERIES:, :, 0] = 122
    batch.write()
    batch.check()


@pytest.mark.parametrize("shift", [-110, 110])
@pytest.mark.parametrize("first", [0, 40])
def test_one_kv_split_is_out_of_range(wide, shift, first):
    shifted(wide, QUERIES, shift, slice(first, wide.size(128, 2048))).check()


@pytest.mark.parametrize("shift", [-90, 0, 90])
def test_sinks_at_the_logits_height(wide, shift):
    sinks = torch.tensor([-torch.inf, -200, 5, shift + 5.0], device=wide.device)
    shifted(wide, QUERIES, shift).check(sinks=sinks)


@pytest.mark.parametrize("softcap", [1e3, 1e6, 1e9])
def test_a_cap_far_above_the_logits(wide, softcap):
    shifted(wide, QUERIES, 0).check(softcap=softcap)


@pytest.mark.parametrize(("shift", "power"), [(60, 80), (0, -80), (0, 110), (0, -110)])
def test_values_near_the_ends_of_the_range(wide, shift, power):
    """The weights are in range, but times values of 1e24 or 1e-24 they are not."""
    if wide.dtype is torch.float16:
        pytest.skip("float16 cannot hold such values")
    batch = shifted(wide, wide.size(QUERIES, 4500), shift, slice(130, 190))
    expected = batch.expected()
    batch.v[0] *= 2.0**power  # exactly
    batch.write()
    out = batch.run()
    oracle.assert_close((out.double() * 2.0**-power).to(out.dtype), expected)
