"""The studies' own counts."""

import torch

import block_lists


def test_one_small_block_wastes_lines_only_where_v_is_transposed():
    """It uses all of K's lines, and a quarter of each of V's."""
    member = torch.tensor([False, True, False, False])
    assert block_lists.bytes_touched_per_byte_used(member, 16, "packed") == 1
    assert block_lists.bytes_touched_per_byte_used(member, 16, "packed-transposed-v") == 2.5
