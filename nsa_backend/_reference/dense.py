"""The plan for dense checkpoints in PyTorch: exact attention, or selection by sketches."""

from collections import Counter
from dataclasses import dataclass

import torch

from nsa_backend._core.batch import BatchMetadata
from nsa_backend._core.cache_view import CacheView
from nsa_backend._core.layer_spec import LayerSpec
from nsa_kernels.common.counters import COUNTERS
from nsa_kernels.common.draw_rule import QUERY_BLOCK, DrawRule
from nsa_kernels.common.score_mod import ScoreMod
from nsa_kernels.variants import PROMPT_END_LEN

from . import counters
from .draws import draw_blocks, draw_tokens
from .request import Attended, Request, lse_of_no_keys, requests_of


@dataclass
class SketchPlan:
    batch: BatchMetadata
    layer: LayerSpec
    tokens: int
    rule: DrawRule | None = None
    prefill_rule: DrawRule | None = None

    def run(
        self,
        out: torch.Tensor,
        q: torch.Tensor,
        cache: CacheView,
        score_mod: ScoreMod,
        sparse_count: torch.Tensor | None = None,
    ) -> torch.Tensor | None:
        out.zero_()
        lse = lse_of_no_keys(q, score_mod) if self.batch.with_lse else None

        def store(tokens: torch.Tensor, result: Attended) -> None:
            out[tokens] = result.out.to(out.dtype)
            if lse is not None and result.lse is not None:
                lse[tokens] = result.lse

        for request in requests_of(self.batch, self.layer, cache, score_mod):
            every, selecting = request.tokens, self.selecting(request)
            begin, end = (
                (selecting[0].start, selecting[-1].stop) if selecting else (every.stop,) * 2
            )
            for exact in range(every.start, begin), range(end, every.stop):
                for tokens in request.pieces(exact):
                    store(tokens, request.attend_exactly(q[tokens], tokens))
            counts = counters.tally(request, selecting=end - begin)
            counts["kept_exact_queries"] = every.stop - end
            for query_block in selecting:
                tokens = torch.arange(query_block.start, query_block.stop, device=q.device)
                result, more = self._attend_sparsely(request, q[tokens], tokens)
                store(tokens, result)
                counts += more
            if sparse_count is not None:
                wanted = [counts[name] for name in COUNTERS[: sparse_count.numel()]]
                sparse_count += sparse_count.new_tensor(wanted).view(sparse_count.shape)
        return lse

    def selecting(self, request: Request) -> list[range]:
        """The query blocks that select, as consecutive tokens of q."""
        rule, size, tokens = self.rule, 1, request.tokens
        if not request.is_decode:
            rule, size = self.prefill_rule, QUERY_BLOCK.value
            tokens = tokens[:-PROMPT_END_LEN]
        if rule is None or request.force_exact:
            return []
        every = (tokens[at : at + size] for at in range(0, len(tokens), size))
        return [some for some in every if some.start + request.to_position + 1 >= rule.selects_from]

    def _attend_sparsely(
        self, request: Request, q: torch.Tensor, tokens: torch.Tensor
    ) -> tuple[Attended, Counter[str]]:
        """Attention for one query block, and what it adds to the counters."""
        position = tokens + request.to_position
        if request.is_decode:
            assert self.rule is not None
            drawn = draw_tokens(request, q, position, self.rule)
            return drawn.attended, counters.of_tokens(drawn)
        assert self.prefill_rule is not None
        drawn = draw_blocks(request, q, position, self.prefill_rule)
        return drawn.attended, counters.of_blocks(drawn)


ExactPlan = SketchPlan
"""With no rule, no query selects."""
