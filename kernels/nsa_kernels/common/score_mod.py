"""Score modifiers: the scale, softcap, ALiBi and sinks."""

from typing import NamedTuple

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


class ScoreMod(NamedTuple):
    """The score modifiers, which turn q . k into a logit. Options that are off are None."""

    scale: float
    softcap: float | None
    alibi_slopes: tl.tensor  # [heads]
    sinks: tl.tensor  # [heads]: one more logit in each softmax, with a value of zero
    alibi_sqrt: tl.constexpr = tl.constexpr(False)  # whether slopes act on the distance's root


@triton.jit
def per_head(values: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Load each head's slope or sink, converted to base 2."""
    return tl.load(values + head).to(tl.float32) * LOG2_E


@triton.jit
def alibi(score_mod: ScoreMod, head: tl.tensor, distance: tl.tensor) -> tl.tensor:
    """The ALiBi penalty on the logit of a key that lies `distance` tokens before its query."""
    distance = distance.to(tl.float32)
    if score_mod.alibi_sqrt:
        distance = tl.sqrt(tl.maximum(distance, 0.0))
    return per_head(score_mod.alibi_slopes, head) * distance


@triton.jit
def soft_capped(logits: tl.tensor, softcap: float) -> tl.tensor:
    """cap * tanh(logits / cap), with the logits and the result in base 2."""
    cap = softcap * LOG2_E
    x = logits * (1 / cap)
    divisor = tl.exp2(x * (2 * LOG2_E)) + 1
    reciprocal = tl.rsqrt(divisor * divisor)  # on AMD, a division takes ten instructions
    capped = cap - 2 * cap * reciprocal  # near 0, this would cancel
    return tl.where(x * x < 2**-10, logits * (1 - x * x * (1 / 3)), capped)


@triton.jit
def modified(
    logits: tl.tensor, score_mod: ScoreMod, head: tl.tensor, distance: tl.tensor
) -> tl.tensor:
    """Apply the softcap and ALiBi to logits that are already scaled."""
    if score_mod.softcap is not None:
        logits = soft_capped(logits, score_mod.softcap)
    if score_mod.alibi_slopes is not None:
        logits -= alibi(score_mod, head, distance)
    return logits
