"""What takes the place of transformers' attention mask: one forward pass, without its padding."""

from collections.abc import Callable
from typing import Any

import torch
from transformers.masking_utils import bidirectional_mask_function, prepare_padding_mask

from ._refusals import StandIn


class OtherMask(StandIn):
    """A mask that we do not implement. Some models make masks that no layer uses."""

    def __init__(self, architecture: str, cause: str) -> None:
        self.architecture, self.cause = architecture, cause


class Step(StandIn):
    """The real tokens of a padded batch. Every layer of one kind shares it.

    Args:
        real: [batch, keys] bool: the keys that are not padding.
        queries: In each row. If `causal`, they are the last of the keys.

    Attributes:
        position: [batch, keys]: each key's place among its row's real ones, or -1 for padding.
        seq_lens, query_start: As `paged_attention` takes them.
        real_queries: Their indices among all the batch's queries, or None if none is padding.
    """

    cause = "it computes with its attention mask, outside transformers' attention interface"

    def __init__(
        self, architecture: str, real: torch.Tensor, queries: int, causal: bool, window: int | None
    ) -> None:
        self.architecture = architecture
        self.real, self.queries, self.causal, self.window = real, queries, causal, window
        counted = real.cumsum(1, dtype=torch.int32)
        self.position, self.seq_lens = counted.mul(real).sub(1), counted[:, -1].contiguous()
        asks = real[:, -queries:] if causal else real.new_ones(len(real), queries)
        self.query_start = torch.nn.functional.pad(asks.sum(1).cumsum(0).int(), (1, 0))
        self.real_queries = None if asks.all() else asks.flatten().nonzero()[:, 0]
        self._continues: torch.Tensor | None = None

    def __getitem__(self, index: Any) -> "Step":
        """Keep the last queries. Gemma 4 slices its masks so, for the layers that share a cache."""
        match index:
            case (_, _, slice(start=int(start)), _) if start < 0:
                if index == (slice(None), slice(None), slice(start, None), slice(None)):
                    return self.part(max(self.queries + start, 0), self.queries)
        self._refuse()

    def part(self, start: int, stop: int) -> "Step":
        """The step of only those queries."""
        if (start, stop) == (0, self.queries):
            return self
        real = self.real[:, : self.real.shape[1] - (self.queries - stop) * self.causal]
        return Step(self.architecture, real, stop - start, self.causal, self.window)

    def check_continues(self, past: torch.Tensor) -> None:
        """Refuse a mask that disagrees with `past`, by which the cached keys were placed."""
        if past is not self._continues and not torch.equal(past, self.real[:, : past.shape[1]]):
            raise ValueError(
                "attention_mask has changed for tokens that are already cached, and nsa_rocm "
                "does not cache padding: start again with a new cache"
            )
        self._continues = past


@torch.compiler.disable
def step_of(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int,
    kv_offset: int,
    mask_function: Callable[..., torch.Tensor],
    attention_mask: torch.Tensor | None,
    device: torch.device,
    config: Any,
    local_size: int | None = None,
    use_vmap: bool = False,
    **_: Any,
) -> Step | OtherMask:
    """transformers' mask interface, for causal, sliding-window and bidirectional masks."""
    name, end = config.model_type or type(config).__name__, kv_offset + kv_length
    if attention_mask is None:
        real = torch.ones(batch_size, kv_length, dtype=torch.bool, device=device)
    else:
        real = prepare_padding_mask(attention_mask, kv_length, kv_offset)[:, kv_offset:end]
    if mask_function is bidirectional_mask_function:
        return Step(name, real, q_length, causal=False, window=None)
    if q_offset + q_length != end:
        return OtherMask(name, "its queries do not end the cache, as with a static cache")
    query = torch.arange(q_offset, end, device=device)[None]
    row = torch.arange(batch_size, device=device)[:, None]
    if use_vmap or not _is_a_sliding_window(mask_function, row, query, kv_offset, local_size, real):
        return OtherMask(
            name,
            "its mask is not causal, sliding-window or fully bidirectional, as with image tokens, "
            "chunked attention or packed sequences",
        )
    if local_size is not None and end > local_size:
        runs = real[:, 0] + (real[:, 1:] > real[:, :-1]).sum(1)
        if (runs > 1).any():
            return OtherMask(
                name,
                "its sliding window would count the padding that lies between these tokens, and "
                "nsa_rocm drops padding, so pad on the left",
            )
    return Step(name, real, q_length, causal=True, window=local_size)


def _is_a_sliding_window(
    sees: Callable[..., torch.Tensor],
    row: torch.Tensor,
    query: torch.Tensor,
    first_key: int,
    window: int | None,
    real: torch.Tensor,
) -> bool:
    """Try the mask on both sides of both ends of each real query's window."""
    last_key = first_key + real.shape[1] - 1
    first_real = first_key + real.int().argmax(1, keepdim=True)
    first = first_real if window is None else first_real.maximum(query - window + 1)
    head = query.new_zeros(())
    right = sees(row, head, query, first) & sees(row, head, query, query)
    right = right & ~(sees(row, head, query, (query + 1).clamp(max=last_key)) & (query < last_key))
    right = right & ~(
        sees(row, head, query, (first - 1).maximum(first_real)) & (first > first_real)
    )
    return bool((right | ~real[:, -query.shape[1] :]).all())
