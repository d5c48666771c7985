"""Stands in for SGLang's compiled kernels, which it imports even where it calls none.

Speculation does call some. They are written here for chains of drafts, and refuse trees.
Gemma 4 calls its norms through `torch.ops`, and Qwen3.5's kernels are in `delta_net.py`.
"""

import ctypes
import sys

import delta_net
import torch

sys.modules[f"{__name__}.mamba"] = delta_net
sys.modules[f"{__name__}.speculative"] = sys.modules[__name__]


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*arguments, **options):
        raise RuntimeError(f"sgl_kernel.{name} is not installed")

    return missing


def _runs(rows, starts, ends):
    """Each request's row and columns of the table, and their place in a flat list of slots."""
    at = 0
    for row, start, end in zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=False):
        yield (row, slice(start, end)), slice(at, at := at + end - start)


def assign_req_to_token_pool_cpu(rows, table, starts, ends, slots, width):
    for columns, place in _runs(rows, starts, ends):
        table[columns] = slots[place]


def assign_extend_cache_locs_cpu(rows, table, starts, ends, slots, width):
    for columns, place in _runs(rows, starts, ends):
        slots[place] = table[columns]


def assign_draft_cache_locs_contiguous_cpu(rows, table, lengths, slots, width, topk, steps):
    assign_extend_cache_locs_cpu(rows, table, lengths, lengths + topk * steps, slots, width)


def fill_bonus_tokens_cpu(accepted, counts, bonus, stride):
    bonus.copy_(accepted.view(-1, stride)[range(len(counts)), counts - 1])


def fill_accept_out_cache_loc_cpu(accept_index, slots, accepted_slots):
    kept = accept_index[accept_index >= 0]
    accepted_slots[: len(kept)] = slots[kept]


def copy_all_layer_kv_cache_cpu(addresses, row_bytes, targets, sources):
    for address, size in zip(addresses.tolist(), row_bytes.tolist(), strict=True):
        for target, source in zip(targets.tolist(), sources.tolist(), strict=True):
            ctypes.memmove(address + target * size, address + source * size, size)


def _link_chains(lengths, positions, index, next_token, next_sibling, width):
    depth = index.new_tensor(range(width))
    positions.view(-1, width).copy_(lengths[:, None] + depth)
    index.view(-1).copy_(index.new_tensor(range(index.numel())))
    next_token.copy_((depth + 1).where(depth + 1 < width, -1))
    next_sibling.fill_(-1)


def reconstruct_indices_from_tree_mask(mask, lengths, *outputs_and_sizes):
    *outputs, _, width = outputs_and_sizes
    masks = mask.view(-1, width, width)
    assert masks.equal(masks.new_ones(masks.shape).tril()), "the drafts are a tree"
    _link_chains(lengths, *outputs, width)


def build_tree_kernel_efficient_cpu(parents, chosen, lengths, mask, *outputs_and_sizes):
    *outputs, topk, _, width, _ = outputs_and_sizes
    assert topk == 1, "the drafts are a tree"
    _link_chains(lengths, *outputs, width)


def verify_tree_greedy_cpu(predicts, accept_index, accept_token_num, candidates, **more):
    wanted, index = more["target_predict"].view(candidates.shape), more["retrive_index"]
    counts = (candidates[:, 1:] == wanted[:, :-1]).cumprod(1).sum(1)
    accept_token_num.copy_(counts.clamp(max=accept_index.shape[1] - 1))
    for row, count in enumerate((accept_token_num + 1).tolist()):
        accept_index[row, :count] = index[row, :count]
        predicts[index[row, :count]] = wanted[row, :count].to(predicts.dtype)


def _gemma_qkv_rmsnorm(q, k, v, q_weight, k_weight, *, head_dim, eps, **head_counts):
    for x, weight in (q, q_weight), (k, k_weight), (v, None):
        if x is not None:
            heads = x.unflatten(-1, (-1, head_dim))
            heads.copy_(torch.nn.functional.rms_norm(heads, [head_dim], weight, eps))


torch.ops.sgl_kernel.gemma_qkv_rmsnorm_cpu = _gemma_qkv_rmsnorm
for _name in (
    "gemma_rmsnorm_residual_scalar_cpu",
    "gemma_dual_rmsnorm_residual_scalar_cpu",
    "gemma4_fused_routing_cpu",
    "gemma_routing_post_topk_cpu",
):
    setattr(torch.ops.sgl_kernel, _name, __getattr__(_name))
for _name, _operator in delta_net.OPERATORS.items():
    setattr(torch.ops.sgl_kernel, _name, _operator)
