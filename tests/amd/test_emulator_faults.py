"""The emulator can fail: planted faults in the assembly and in the arguments are all caught."""

import re

import pytest
import torch

from amd.test_emulated_methods import MIXED, each_target
from nsa_backend._methods import paths
from support.batches import Batch
from support.emulator import dispatch
from support.emulator.device import emulating
from support.emulator.errors import Fault, Unsupported
from support.far import FarBatch

pytestmark = [each_target, pytest.mark.compiles]


def editing(kernel, pattern, replacement):
    def edit(name, assembly):
        if name != kernel:
            return assembly
        edited, count = re.subn(pattern, replacement, assembly)
        if not count:
            pytest.fail(f"{kernel} no longer has {pattern}")
        return edited

    return edit


def exact(target, kind=Batch):
    """The first case of test_emulated_methods.py, so that nothing more is compiled."""
    return kind(target, MIXED, (8, 2), 128)


EDITS = {
    "factors swapped": ("attend_kernel", r"(v_mfma\S+ \S+) (\S+) (\S+)", r"\1 \3 \2"),
    "the wrong format": ("attend_kernel", r"(v_mfma\S+)_bf16", r"\1_f16"),
    "lost writes to LDS": ("attend_kernel", r"\tds_write.*", ""),
    "a sum that is never cleared": ("attend_kernel", r"(v_mfma\S+ (\S+), \S+ \S+) 0\n", r"\1 \2\n"),
    "no exponential": ("merge_kernel", r"v_exp_f32", "v_mov_b32"),
    "lost stores": ("merge_kernel", r"\tglobal_store.*", ""),
}


@pytest.mark.parametrize("fault", EDITS)
def test_edited_assembly_is_caught(target, fault):
    """The oracle catches the fault, or the emulator does if poison becomes an address."""
    with emulating(target.name, edit=editing(*EDITS[fault])):
        batch = exact(target)
        with pytest.raises((AssertionError, Fault)):
            batch.check()


def test_a_page_offset_of_32_bits_fails_only_in_a_large_cache(target):
    """The upper half of each 64-bit product is dropped."""
    product = r"(v_mad_[iu]64_[iu]32 v\[\d+:(\d+)\].*, 0)\n"
    edit = editing("attend_kernel", product, r"\1\n\tv_mov_b32 v\2, 0\n")
    with emulating(target.name, edit=edit):
        exact(target).check()
        with pytest.raises(AssertionError):
            exact(target, FarBatch).check()


@pytest.mark.parametrize(
    ("pattern", "replacement", "error", "message"),
    [
        ("s_endpgm", "s_endpgm\n\tv_novel_f32 v0, v1", Unsupported, "unknown opcode v_novel_f32"),
        (r"(global_store.*)", r"\1 novel:1", Unsupported, "unknown modifier novel of global_store"),
        ("denorm_mode_32 3", "denorm_mode_32 0", Unsupported, "float_denorm_mode_32 0"),
        ("s_endpgm", "\n.LBB9_9:\n\ts_branch .LBB9_9", Fault, "has not ended after"),
    ],
)
def test_code_that_cannot_be_run_raises(target, monkeypatch, pattern, replacement, error, message):
    monkeypatch.setattr(dispatch, "MOST_BLOCKS", 1000)
    edit = editing("write_kernel", pattern, replacement)
    with emulating(target.name, edit=edit), pytest.raises(error, match=message):
        exact(target)


def test_a_read_past_a_short_tensor_raises_though_its_storage_goes_on(target):
    with emulating(target.name):
        batch = exact(target)
        k, v, slots = batch.k[1], batch.v[1], batch.slots(1)
        with pytest.raises(Fault, match=r"are outside .*\.base"):
            paths.store(batch.cache, k, v[:-1], slots)


def test_a_write_past_the_last_page_raises(target):
    with emulating(target.name):
        batch = exact(target)
        slots = torch.tensor([batch.cache.pages * batch.cache.page_size])
        with pytest.raises(Fault, match=r"are outside .*\.base") as caught:
            paths.store(batch.cache, batch.k[4], batch.v[4], slots)
    assert re.search(r"in write_kernel: global_store.*\.py:\d+", caught.value.__notes__[0])
