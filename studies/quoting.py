"""Count the tokens that a model quotes from its context, with exact attention and sparse decode.

    python studies/quoting.py [MODEL]

The default model's keys have outlying channels, which make a 2-bit sketch noisy. Every layer
selects, through the public functions. It needs no GPU.
"""

import argparse
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from nsa_backend import PagedKVCache, SparseConfig, paged_attention, write_kv

CONTEXT, PAGE, QUOTE, CUE = 2048, 64, 64, 8
QUOTE_STARTS = (200, 500, 900, 1300)
SPARSE = SparseConfig(budget=512, local=128, exact_below=0)


class Reader:
    """A model that has read a text, up to the last `QUOTE` positions of the context."""

    def __init__(self, name: str) -> None:
        AttentionInterface.register("study", self._attend)
        self._model = AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation="study"
        )
        text = " ".join(topics["compound"].split())
        self._tokens = torch.tensor(AutoTokenizer.from_pretrained(name).encode(text[:20000]))
        self._caches: dict[int, PagedKVCache] = {}
        self._run(self._tokens[: CONTEXT - QUOTE], 0, None)

    def _run(self, tokens: torch.Tensor, start: int, sparse: SparseConfig | None) -> torch.Tensor:
        self._positions, self._sparse = torch.arange(start, start + len(tokens)), sparse
        return self._model(tokens[None], position_ids=self._positions[None]).logits[0]

    def _attend(self, layer: Any, *qkv_mask: Any, scaling: float, **_: Any) -> tuple[Any, None]:
        q, k, v = (heads[0].transpose(0, 1) for heads in qkv_mask[:3])
        if layer.layer_idx not in self._caches:
            self._caches[layer.layer_idx] = PagedKVCache.allocate(
                CONTEXT // PAGE, PAGE, *k.shape[1:], k.dtype, k.device, SPARSE
            )
        write_kv(cache := self._caches[layer.layer_idx], k, v, self._positions)
        lengths = self._positions.int() + 1
        starts = torch.arange(len(q) + 1, dtype=torch.int32)  # each query is a decode step
        if self._sparse is None:
            lengths, starts = lengths[-1:], starts[[0, -1]]
        table = torch.arange(CONTEXT // PAGE, dtype=torch.int32).repeat(len(lengths), 1)
        out = paged_attention(q, cache, table, starts, lengths, scale=scaling, sparse=self._sparse)
        return out[None], None

    def quoted(self, sparse: SparseConfig | None) -> int:
        """How many tokens of the quotes it predicts, once the first `CUE` of each are given."""
        right = 0
        for start in QUOTE_STARTS:
            quote = self._tokens[start : start + QUOTE]
            predicted = self._run(quote, CONTEXT - QUOTE, sparse).argmax(1)
            right += int((predicted[CUE - 1 : -1] == quote[CUE:]).sum())
        return right


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="EleutherAI/pythia-160m")
    reader, total = Reader(parser.parse_args().model), len(QUOTE_STARTS) * (QUOTE - CUE)
    print(f"{reader.quoted(None)} of {total}: exact", flush=True)
    print(f"{reader.quoted(SPARSE)} of {total}: sparse")


if __name__ == "__main__":
    main()
