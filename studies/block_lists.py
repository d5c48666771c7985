"""Count the bytes that gathering blocks of each size touches, in each layout. Needs no GPU.

A set of lists is [requests, queries, kv_heads, count]: neighbouring queries at a context's end.
"""

import itertools
from pydoc_data.topics import topics
from typing import Any

import torch

from nsa_backend import view_cache

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT, BUDGET, SINK, LOCAL = 8192, 1024, 64, 256
REQUESTS, QUERIES, KV_HEADS = 32, 4, 8
BLOCKS, KINDS = (16, 32, 64), ("model", "local", "random")
_PAGE, _DIM, _LINE = 64, 128, 128


def model_logits() -> torch.Tensor:
    """[requests, queries, kv_heads, group, keys], on the prose of Python's own manual.

    The model is small, so its layers and its last few runs of queries stand for more heads.
    """
    from transformers import AttentionInterface, AutoModel, AutoTokenizer
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    found = []

    def record(layer: Any, q: torch.Tensor, k: torch.Tensor, *rest: Any, **options: Any) -> Any:
        if layer.layer_idx >= 2:  # the first layers are exact
            last = q[0, :, -4 * QUERIES :].unflatten(0, (k.shape[1], -1))
            logits = torch.einsum("hgnd,hkd->hngk", last, k[0]) * options["scaling"]
            found.append(logits.unflatten(1, (4, QUERIES)).flatten(0, 1))
        return sdpa_attention_forward(layer, q, k, *rest, **options)

    AttentionInterface.register("recorded", record)
    model = AutoModel.from_pretrained(MODEL, attn_implementation="recorded", dtype=torch.float32)
    text = "\n".join(topics[name] for name in ("execmodel", "objects", "types", "specialnames"))
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, truncation=True, max_length=CONTEXT)
    with torch.no_grad():
        model(torch.tensor([tokens.input_ids]), use_cache=False)
    runs = torch.cat(found)
    runs = runs[torch.randperm(len(runs))[: REQUESTS * KV_HEADS]]
    return runs.unflatten(0, (REQUESTS, KV_HEADS)).transpose(1, 2)


def select_blocks(logits: torch.Tensor, kind: str, block: int) -> torch.Tensor:
    """Take the top-k. Kind "model" scores by the true largest logit, which a sketch estimates."""
    start = torch.arange(0, CONTEXT, block)
    forced = (start < SINK) | (start >= CONTEXT - LOCAL)
    block_max = logits.unflatten(-1, (-1, block)).amax(-1).masked_fill(forced, -torch.inf)
    scores = block_max.softmax(-1).sum(-2)
    if kind != "model":
        scores = torch.rand_like(scores) if kind == "random" else start.expand_as(scores).float()
    return scores.masked_fill(forced, torch.inf).topk(BUDGET // block).indices.sort().values


def membership(lists: torch.Tensor, block: int) -> torch.Tensor:
    """[requests, queries, kv_heads, blocks]: whether the query lists the block."""
    return torch.zeros(*lists.shape[:3], CONTEXT // block, dtype=torch.bool).scatter(3, lists, True)


def _lines_of_tokens(layout: str) -> torch.Tensor:
    """[page, 2 * dim]: the line that holds each bf16 element of one head of one page."""
    shapes = {
        "HND": [(_PAGE, _DIM), (_PAGE, _DIM)],
        "packed": [(_DIM // 8, _PAGE, 8), (_PAGE // 8, _DIM, 8)],
        "packed-transposed-v": [(_DIM // 8, _PAGE, 8), (_DIM, _PAGE)],
    }[layout]
    lines = (torch.arange(2 * _PAGE * _DIM) * 2 // _LINE).float().chunk(2)
    cache = view_cache(layout, *map(lambda part, shape: part.view(1, 1, *shape), lines, shapes))
    return torch.cat([cache._keys.reshape(_PAGE, _DIM), cache._values.reshape(_PAGE, _DIM)], 1)


def bytes_touched_per_byte_used(member: torch.Tensor, block: int, layout: str) -> float:
    lines, touched = _lines_of_tokens(layout), 0
    pages = member.reshape(-1, _PAGE // block)
    for pattern, count in zip(*pages.unique(dim=0, return_counts=True), strict=True):
        touched += int(count) * len(lines[pattern.repeat_interleave(block)].unique()) * _LINE
    return touched / (int(member.sum()) * block * 2 * _DIM * 2)


def main() -> None:
    torch.manual_seed(0)
    logits, layouts = model_logits(), ("HND", "packed", "packed-transposed-v")
    lists = {key: select_blocks(logits, *key) for key in itertools.product(KINDS, BLOCKS)}
    print(
        "lists | block |", " | ".join(layouts), f"| shared with the last query | union of {QUERIES}"
    )
    for (kind, block), chosen in lists.items():
        member = membership(chosen, block)
        ratios = [bytes_touched_per_byte_used(member, block, layout) for layout in layouts]
        shared = (member[:, 1:] & member[:, :-1]).sum() / member[:, 1:].sum()
        union = member.any(1).sum() / member[:, 0].sum()
        print(
            kind, block, *(f"{x:.2f}" for x in ratios), f"{shared:.0%}", f"{union:.2f}", sep=" | "
        )


if __name__ == "__main__":
    main()
