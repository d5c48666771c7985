"""Compare the dropped mass that sparse decode reports with the true one, on real weights.

    python studies/dropped_mass.py TEXT [--model MODEL] [--context TOKENS]

The model reads the text exactly. Its last tokens are then decoded at each budget, with every layer
but the first two selecting, as in a server. The truth is the exact softmax's mass on the tokens
that a head did not keep. It needs no GPU.
"""

import argparse
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from nsa_backend import PagedKVCache, SparseConfig, paged_attention, write_kv
from nsa_backend._reference import dense, tokens, topk
from nsa_backend._serving import ServerConfig

PAGE, CHUNK, DECODED = 64, 1024, 96
BUDGETS = (512, 1024, 2048, 4096)


class Reader:
    """A model that has read a text, up to its last `DECODED` tokens."""

    def __init__(self, name: str, text: str, context: int) -> None:
        AttentionInterface.register("study", self._attend)
        self._model = AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation="study"
        )
        self._tokens = torch.tensor(AutoTokenizer.from_pretrained(name).encode(text)[:context])
        if len(self._tokens) < context:
            raise ValueError(f"the text has only {len(self._tokens)} tokens")
        self._table = torch.arange(-(-context // PAGE), dtype=torch.int32)
        self._caches: dict[int, PagedKVCache] = {}
        for positions in torch.arange(context - DECODED).split(CHUNK):
            self._run(positions, None, logits=1)

    def decode(self, sparse: SparseConfig | None) -> torch.Tensor:
        """The logprobs after each of the last tokens."""
        positions = torch.arange(len(self._tokens))[-DECODED:]
        return self._run(positions, sparse, DECODED).log_softmax(-1)

    def _run(self, positions: torch.Tensor, sparse: SparseConfig | None, logits: int) -> Any:
        self._positions, self._sparse = positions, sparse
        options = {"position_ids": positions[None], "logits_to_keep": logits, "use_cache": False}
        return self._model(self._tokens[positions][None], **options).logits[0]

    def _attend(self, layer: Any, *qkv_mask: Any, scaling: float, **_: Any) -> tuple[Any, None]:
        q, k, v = (heads[0].transpose(0, 1) for heads in qkv_mask[:3])
        if layer.layer_idx not in self._caches:
            self._caches[layer.layer_idx] = PagedKVCache.allocate(
                len(self._table), PAGE, *k.shape[1:], k.dtype, k.device, SparseConfig()
            )
        write_kv(cache := self._caches[layer.layer_idx], k, v, self._positions)
        sparse = self._sparse if layer.layer_idx >= ServerConfig().exact_layers else None
        lengths = self._positions.int() + 1
        starts = torch.arange(len(q) + 1, dtype=torch.int32)  # each query is a decode step
        if sparse is None:
            lengths, starts = lengths[-1:], starts[[0, -1]]
        table = self._table.repeat(len(lengths), 1)
        out = paged_attention(q, cache, table, starts, lengths, scale=scaling, sparse=sparse)
        return out[None], None


def masses(reader: Reader, sparse: SparseConfig) -> tuple[torch.Tensor, ...]:
    """The logprobs, and the reported and the true dropped mass of each head that selected."""
    pairs = []

    def recorded(request: Any, q: torch.Tensor, position: int, choice: tokens.Choice) -> Any:
        result, reported = tokens.attend_with_tail(request, q, position, choice)
        every = torch.arange(position + 1).expand(len(choice.kept), -1)
        weights = request.gather(q, position, every)[0][:, :, 0].softmax(-1)
        kept = weights.gather(2, choice.kept[:, None].expand(-1, weights.shape[1], -1))
        selects = ~request.is_blind(q[0], topk.candidates(position, sparse._rule))
        pairs.append(torch.stack([reported, 1 - kept.sum(-1)])[:, selects].flatten(1))
        return result, reported

    with patch.object(dense, "attend_with_tail", recorded):
        return reader.decode(sparse), *torch.cat(pairs, 1)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file of prose")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--context", type=int, default=16384)
    arguments = parser.parse_args()
    reader = Reader(arguments.model, arguments.text.read_text("utf-8-sig"), arguments.context)
    exact = reader.decode(None)
    print("budget | mean reported, true | error: median, 95% | KL")
    for budget in BUDGETS:
        logprobs, reported, true = masses(reader, SparseConfig(budget=budget, exact_below=0))
        error = (reported - true).abs().quantile(torch.tensor([0.5, 0.95]))
        kl = (exact.exp() * (exact - logprobs)).sum(-1).mean()
        print(
            f"{budget} | {reported.mean():.3f}, {true.mean():.3f}",
            f"| {error[0]:.3f}, {error[1]:.3f} | {kl:.4f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
