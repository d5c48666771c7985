"""Sparse decode and sparse prefill in float64, from their rules. Shares no code with the package.

Keys and values are [length, kv_heads, dim], and the queries are their last positions.
"""

import math

import torch
from torch.nn.functional import pad

BLOCK, QUERY_BLOCK, EXACT_END = 64, 128, 128
TEAM, EPOCH = 16, 32  # the heads that draw together, and the positions that have the same coins


def least_budget(config, name="budget"):
    """A fixed budget, or else the floor."""
    return getattr(config, name) or (1536 if name == "budget" else 16384)


def _share(config, name):
    """Of the context, to the nearest 1/4096. A fixed budget has none."""
    share = config.budget_share or 0
    if name == "prefill_budget":
        share = max(2 * share, 1 / 3)
    return round(share * 4096) / 4096 if getattr(config, name) is None else 0


def budget_at(config, context, name="budget"):
    """A query's budget in tokens."""
    return max(least_budget(config, name), context * _share(config, name))


def selects(config, context, name="budget"):
    """Only in a context that is longer than its budget, and than the blocks that can be forced."""
    local = config.local + (0 if name == "budget" else QUERY_BLOCK - 1)
    forced = BLOCK * (math.ceil(config.sink / BLOCK) + math.ceil((local - 1) / BLOCK) + 1)
    return context >= config.exact_below and context > max(least_budget(config, name), forced)


def candidates(config, context):
    """The tokens that compete. The blocks before and after them are forced."""
    return slice(math.ceil(config.sink / BLOCK) * BLOCK, (context - config.local) // BLOCK * BLOCK)


def sample_places(config, context):
    """The totals' samples: one in each equal part of the candidates, at a golden-ratio offset."""
    free = candidates(config, context)
    offsets = (nth + nth * 159 % 256 / 256 for nth in range(256))
    return [free.start + math.floor(at * (free.stop - free.start) / 256) for at in offsets]


def rotation(dim, device):
    """Orthonormal Hadamard blocks along the diagonal, as large as divide `dim`."""
    block = torch.ones(1, 1, dtype=torch.float64)
    while dim % (2 * len(block)) == 0:
        block = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]).double(), block) / 2**0.5
    return torch.block_diag(*[block] * (dim // len(block))).to(device)


def _grouped(q, k):
    return q.double().view(k.shape[-2], -1, k.shape[-1])


def _blocks(k):
    """The means, the deviations and their root mean square, of k [blocks * 64, kv_heads, dim]."""
    blocks = k.double().unflatten(0, (-1, BLOCK))
    deviations = blocks - (mean := blocks.mean(1, keepdim=True))
    return mean, deviations, deviations.square().mean((1, 3), keepdim=True).sqrt().clamp(min=1e-300)


def sketched_products(q, k, gain=1.0):
    """q [heads, dim] . k as [kv_heads, group, tokens], with q in 8 bits and whole blocks of k in 2.

    The second result bounds what float32 may change: a number at the edge of a level can round
    the other way.
    """

    def dot(queries, keys):
        keys = keys.expand(-1, BLOCK, -1, -1).flatten(0, 1)
        return torch.einsum("hgd,thd->hgt", queries, keys)

    q, (mean, deviations, step), turn = _grouped(q, k), _blocks(k), rotation(k.shape[2], k.device)
    k_steps, q_turned = deviations @ turn / step, q @ turn
    unit = q_turned.abs().amax(-1, keepdim=True).clamp(min=1e-300) / 127
    q_rounded = (q_turned / unit).round() * unit * gain
    k_rounded = (k_steps.floor().clamp(-2, 1) + 0.5) * step
    products = dot(q.half().double(), mean.half().double()) + dot(q_rounded, k_rounded)

    k_unsure = (k_steps - k_steps.round().clamp(-1, 1)).abs() < 1e-5
    q_unsure = ((q_turned / unit).frac().abs() - 0.5).abs() < 1e-3
    slack = dot(q_rounded.abs(), k_unsure * step) + dot(q_unsure * unit * gain, k_rounded.abs())
    return products, slack + dot(q.abs(), mean.abs()) / 1024


def _noise(q, k):
    """[kv_heads, group, blocks]: the error to expect of `sketched_products`."""
    return 0.35 * _blocks(k)[2].flatten(1).T[:, None] * _grouped(q, k).norm(dim=2, keepdim=True)


def _logits(products, distance, k, scale=None, softcap=None, alibi_slopes=None):
    logits = products * (scale or k.shape[2] ** -0.5)
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    if alibi_slopes is not None:
        logits = logits - alibi_slopes.double().view(k.shape[1], -1, 1) * distance
    return logits


class _Draw:
    """What decode and prefill share. Each has `coins`, and `odds` of being drawn."""

    def _wins(self, odds):
        return self.coins * odds < 2**32

    def draws(self, margin=True):
        _, odds, _ = self.odds(margin)
        return odds * self._wins(odds)

    def allows(self, draws):
        """For each token or block, whether the rule gives that draw, within rounding."""
        least, _, most = self.odds()
        drawn = (least <= draws) & (draws <= most) & self._wins(draws)
        return torch.where(draws > 0, drawn, ~self._wins(most))


def _coins(count, position, device):
    return (
        torch.arange(count, device=device) * 0x9E3779B9 + position // EPOCH * 0x6A09E667
    ) % 2**32


class Decode(_Draw):
    """One generating query, q [heads, dim]. Logits are [kv_heads, group, tokens].

    *Draws* are [kv_heads, teams, tokens]: how many times each token counts, which is 0 if unread.
    """

    def __init__(self, q, k, config, sinks=None, **scoring):
        self.q, self.k, self.config, self.scoring = q, k, config, scoring
        self.free = candidates(config, len(k))
        self.distance = torch.arange(len(k) - 1, -1, -1, device=k.device)
        products = torch.einsum("hgd,thd->hgt", _grouped(q, k), k.double())
        self.logits = _logits(products, self.distance, k, **scoring)
        self.sinks = self.logits.new_full((*self.logits.shape[:2], 1), -torch.inf)
        if sinks is not None:
            self.sinks = sinks.double().view_as(self.sinks)
        self.coins = _coins(len(k), len(k) - 1, k.device)

    def log_totals(self, context):
        """With the candidates of a query whose context is that long."""
        logits, free = self.logits, candidates(self.config, context)
        samples = logits[..., sample_places(self.config, context)]
        even, odd = (samples[..., first::2].logsumexp(-1, keepdim=True) for first in (0, 1))
        sampled = even.minimum(odd) + math.log((free.stop - free.start) / 128)
        terms = logits[..., : free.start], sampled, logits[..., free.stop :], self.sinks
        return torch.cat(terms, -1).logsumexp(-1, keepdim=True)

    def odds(self, margin=True):
        """1 over each token's chance, shaped like draws: the least within rounding, true, most."""
        k, scale = self.k[self.free], self.scoring.get("scale") or self.k.shape[2] ** -0.5
        products, slack = sketched_products(self.q, k, gain=1.2)
        products = products + margin * _noise(self.q, k).repeat_interleave(BLOCK, 2) ** 2 * scale
        bar = self.log_totals(len(self.k)) - math.log(budget_at(self.config, len(self.k)))
        for side in 1, 0, -1:
            logits = _logits(products + side * slack, self.distance[self.free], k, **self.scoring)
            teams = torch.stack([team.amax(1) for team in (logits - bar).split(TEAM, 1)], 1)
            rarity = (-teams / math.log(2) - side * 1e-3).clamp(0, 14).long()
            yield pad(1 << rarity, (self.free.start, len(self.k) - self.free.stop), value=1)

    def _of_heads(self, draws):
        return draws.repeat_interleave(TEAM, 1)[:, : self.logits.shape[1]].double()

    def weights(self, draws):
        """The softmax, like the logits, in which each token counts that many times."""
        logits = self.logits + self._of_heads(draws).log()
        return torch.cat([logits, self.sinks], -1).softmax(-1)[..., :-1]

    def dropped_mass(self, draws):
        """[heads]: the weight that the drawn tokens carry for those that were not read."""
        return (
            (self.weights(draws) * (1 - 1 / self._of_heads(draws).clamp(min=1))).sum(-1).flatten()
        )

    def attention(self, v, draws=None):
        """[heads, dim], by default over its own draws."""
        weights = self.weights(self.draws() if draws is None else draws)
        return torch.einsum("hgt,thd->hgd", weights, v.double()).flatten(0, 1)


def query_blocks(config, first, end):
    """The positions (first, end) of each query block that selects, in that chunk of a prompt."""
    return [
        (start, min(start + QUERY_BLOCK, end - EXACT_END))
        for start in range(first, end - EXACT_END, QUERY_BLOCK)
        if config.prefill and selects(config, start + 1, "prefill_budget")
    ]


class Prefill(_Draw):
    """One query block of prompt tokens, q [n, heads, dim].

    Its *draws* are [kv_heads, blocks]: how many times each block counts.
    """

    def __init__(self, q, k, config, sinks=None, **scoring):
        self.q, self.k, self.config, self.sinks, self.scoring = q, k, config, sinks, scoring
        self.first = len(k) - len(q)
        self.free = candidates(config, self.first + 1)
        self.coins = _coins(math.ceil(len(k) / BLOCK), self.first, k.device)

    def _query(self, nth):
        end = self.first + nth + 1
        return Decode(self.q[nth], self.k[:end], self.config, self.sinks, **self.scoring)

    def _weights(self, nth, margin):
        """One query's weight [kv_heads, group, candidates] for each block: most, true, least."""
        q, k, query = self.q[nth], self.k[self.free], self._query(nth)
        scale = self.scoring.get("scale") or k.shape[2] ** -0.5
        products, slack = sketched_products(q, k, gain=1.2)
        flat = sketched_products(q, k, gain=0.0)[0] + math.log(BLOCK) / scale
        distance = query.distance[self.free][BLOCK - 1 :: BLOCK]
        for side in 1, 0, -1:
            best = (products.maximum(flat) + side * slack).unflatten(2, (-1, BLOCK)).amax(-1)
            logits = _logits(best + margin * _noise(q, k) ** 2 * scale, distance, k, **self.scoring)
            yield (logits - query.log_totals(self.first + 1)).sigmoid()

    def odds(self, margin=True):
        """1 over each block's chance, shaped like draws: the least within rounding, true, most."""
        n, group = len(self.q), self.q.shape[1] // self.k.shape[1]
        sampled = [math.ceil((nth + 1) * n / (16 * group)) - 1 for nth in range(16 * group)]
        weights = {nth: torch.stack([*self._weights(nth, margin)]) for nth in set(sampled)}
        rows = [weights[query][:, :, nth % group] for nth, query in enumerate(sampled)]
        budget = 2 * budget_at(self.config, self.first + 1, "prefill_budget") / BLOCK
        forced = self.free.start // BLOCK, len(self.coins) - self.free.stop // BLOCK
        for side, weight in zip((1, 0, -1), torch.stack(rows).mean(0), strict=True):
            rarity = (-(weight * budget).log2() - side * 1e-3).clamp(0, 6).long()
            yield pad(1 << rarity, forced, value=1)

    def attention(self, v, draws=None):
        """[n, heads, dim], by default over its own draws. Also each row's dropped mass."""
        times = (self.draws() if draws is None else draws).repeat_interleave(BLOCK, 1)[:, None]
        times = times.expand(-1, math.ceil(self.q.shape[1] / len(times) / TEAM), -1)
        outs, dropped = [], []
        for query in map(self._query, range(len(self.q))):
            own = times[..., : len(query.k)]
            outs.append(query.attention(v[: len(query.k)], own))
            dropped.append(query.dropped_mass(own))
        return torch.stack(outs), torch.stack(dropped)
