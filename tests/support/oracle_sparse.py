"""Sparse decode and sparse prefill in float64, from their rules. Shares no code with the package.

Keys and values are [length, kv_heads, dim], and the queries are their last positions.
"""

import math

import torch

BLOCK, QUERY_BLOCK, EXACT_END = 64, 128, 128
# The least base-2 score in each bin, from bin 1 to bin 63. Bin 1 also takes all that are lower.
EDGES = [n / 2 for n in range(-46, 0)] + [2.0 * n for n in range(17)]


def least_budget(config, name="budget"):
    """A fixed budget, or else the floor: twice the most blocks that are forced, if that is more."""
    if getattr(config, name) is not None:
        return getattr(config, name)
    floor, queries = (2048, 1) if name == "budget" else (8192, QUERY_BLOCK)
    local_blocks = 1 + math.ceil((config.local + queries - 2) / BLOCK)
    return max(floor, 2 * BLOCK * (math.ceil(config.sink / BLOCK) + local_blocks))


def budget_at(config, context, name="budget"):
    """The tokens that a query may read. An unset budget follows the context, in whole blocks."""
    least = least_budget(config, name)
    if getattr(config, name) is not None:
        return least
    share = (config.budget_share or 1 / 16) * (2 if name == "prefill_budget" else 1)
    return max(least, context // BLOCK * min(round(share * 4096), 4095) // 4096 * BLOCK)


def selects(config, context, name="budget"):
    return context >= config.exact_below and context > least_budget(config, name)


def candidates(config, context):
    """The tokens that compete. The blocks before and after them are forced."""
    return slice(math.ceil(config.sink / BLOCK) * BLOCK, (context - config.local) // BLOCK * BLOCK)


def sample_count(config):
    most_forced = math.ceil(config.sink / BLOCK) * BLOCK + config.local + BLOCK - 1
    budget = least_budget(config)
    return min(256, budget // 8, (budget - most_forced) // 2)


def sample_places(config, context):
    """The tail's samples: one in each equal part of the candidates, at a golden-ratio offset."""
    count, free = sample_count(config), candidates(config, context)
    offsets = (nth + nth * 159 % 256 / 256 for nth in range(count))
    return [free.start + math.floor(at * (free.stop - free.start) / count) for at in offsets]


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


def sketched_products(q, k):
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
    q_rounded = (q_turned / unit).round() * unit
    k_rounded = (k_steps.floor().clamp(-2, 1) + 0.5) * step
    products = dot(q.half().double(), mean.half().double()) + dot(q_rounded, k_rounded)

    k_unsure = (k_steps - k_steps.round().clamp(-1, 1)).abs() < 1e-5
    q_unsure = ((q_turned / unit).frac().abs() - 0.5).abs() < 1e-3
    slack = dot(q_rounded.abs(), k_unsure * step) + dot(q_unsure * unit, k_rounded.abs())
    return products, slack + dot(q.abs(), mean.abs()) / 1024


def is_blind(q, k, config, context, scale=None):
    """[kv_heads]: whether the candidates' sketches are too noisy for q [heads, dim]."""
    steps = _blocks(k[candidates(config, context)])[2].flatten(1)
    step = steps[[int((nth + 0.5) / 64 * len(steps)) for nth in range(64)]].mean(0)
    return 0.35 * step * _grouped(q, k).norm(dim=2).amax(1) * (scale or k.shape[2] ** -0.5) > 3


def _logits(products, distance, k, scale=None, softcap=None, alibi_slopes=None):
    logits = products * (scale or k.shape[2] ** -0.5)
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    if alibi_slopes is not None:
        logits = logits - alibi_slopes.double().view(k.shape[1], -1, 1) * distance
    return logits


class Decode:
    """One generating query, q [heads, dim]. Logits are [kv_heads, group, tokens]."""

    def __init__(self, q, k, config, sinks=None, **scoring):
        self.q, self.k, self.config, self.scoring = q, k, config, scoring
        self.free = candidates(config, len(k))
        self.distance = torch.arange(len(k) - 1, -1, -1, device=k.device)
        products = torch.einsum("hgd,thd->hgt", _grouped(q, k), k.double())
        self.logits = _logits(products, self.distance, k, **scoring)
        self.sinks = self.logits.new_full((*self.logits.shape[:2], 1), -torch.inf)
        if sinks is not None:
            self.sinks = sinks.double().view_as(self.sinks)
        forced = self.logits[..., : self.free.start], self.logits[..., self.free.stop :], self.sinks
        self.anchors = torch.cat(forced, -1).logsumexp(-1, keepdim=True)
        self.blind = is_blind(q, k, config, len(k), scoring.get("scale"))

    def bins(self):
        """The candidates' bins [kv_heads, candidates]: lowest within rounding, true, highest."""
        products, slack = sketched_products(self.q, self.k[self.free])
        for side in -1, 0, 1:
            distance = self.distance[self.free]
            logits = _logits(products + side * slack, distance, self.k, **self.scoring)
            scores = (logits - self.anchors).amax(1) / math.log(2) + side * 1e-3
            yield torch.bucketize(scores, scores.new_tensor(EDGES), right=True).clamp(min=1)

    def _best(self, bins):
        """The candidates that are kept, best first. Within a bin the later one is better."""
        forced = len(self.k) - bins.shape[1]
        room = budget_at(self.config, len(self.k)) - sample_count(self.config) - forced
        return bins.argsort(dim=1, stable=True).flip(1)[:, :room]

    def kept(self, bins):
        """[kv_heads, length] bool: the tokens that the query attends to, given those bins."""
        kept = torch.ones(self.k.shape[1], len(self.k), dtype=torch.bool, device=bins.device)
        kept[:, self.free] = torch.zeros_like(bins, dtype=bool).scatter_(1, self._best(bins), True)
        return kept | self.blind[:, None]

    def _tail(self, bins, v, head):
        """One KV head's log of the dropped mass [group, 1] and its value [group, dim], or None."""
        places = sample_places(self.config, len(self.k))
        if self.blind[head] or not places:
            return None
        cut_off = int(bins[head, self._best(bins)[head, -1]])
        low = (bins[head, [at - self.free.start for at in places]] <= cut_off).tolist()
        samples = [at for at, is_low in zip(places, low, strict=True) if is_low]
        if not samples:
            return None
        cap = self.anchors[head] + (EDGES[cut_off - 1] + 3) * math.log(2)
        logits = self.logits[head][:, samples].minimum(cap)
        dropped = len(self.k) - budget_at(self.config, len(self.k)) + len(places)
        mass = logits.logsumexp(1, keepdim=True) + math.log(dropped / len(samples))
        return mass, (logits / 2).softmax(1) @ v[samples, head]

    def _terms(self, v, bins):
        """For each KV head, the tail's share of the softmax [group, 1], and the output."""
        v = v.double()
        for head, kept in enumerate(self.kept(bins)):
            logits, sinks = self.logits[head][:, kept], self.sinks[head]
            mass, value = self._tail(bins, v, head) or (torch.full_like(sinks, -torch.inf), 0)
            weights = torch.cat([mass, sinks, logits], 1).softmax(1)
            yield weights[:, :1], weights[:, :1] * value + weights[:, 2:] @ v[kept, head]

    def tail_shares(self, v, bins):
        return torch.cat([share for share, _ in self._terms(v, bins)]).flatten()

    def attention(self, v, bins=None):
        """[heads, dim]: a softmax over the kept tokens and the tail, by default of its own bins."""
        bins = list(self.bins())[1] if bins is None else bins
        return torch.cat([out for _, out in self._terms(v, bins)])


def query_blocks(config, first, end):
    """The positions (first, end) of each query block that selects, in that chunk of a prompt."""
    return [
        (start, min(start + QUERY_BLOCK, end - EXACT_END))
        for start in range(first, end - EXACT_END, QUERY_BLOCK)
        if config.prefill and selects(config, start + 1, "prefill_budget")
    ]


def query_block_scores(q, k, config, **scoring):
    """Scores [kv_heads, blocks] for the query block q [n, heads, dim]. Forced is inf."""
    n, (length, kv_heads, _) = len(q), k.shape
    first = length - n
    start, before = torch.arange(0, length, BLOCK, device=q.device), first // BLOCK
    scores = k.new_zeros(kv_heads, len(start), dtype=torch.float64)
    for sample in range(1, 17):
        query = math.ceil(sample * n / 16) - 1
        products = sketched_products(q[query], k[: before * BLOCK])[0].unflatten(2, (-1, BLOCK))
        distance = first + query + 1 - BLOCK - start[:before]
        mass = _logits(products.amax(-1), distance, k, **scoring).exp()
        anchors = mass[..., [0, -4, -3, -2, -1]].sum(-1, keepdim=True)
        scores[:, :before] += (mass / (mass + anchors)).sum(1)
    free = candidates(config, first + 1)
    return scores.masked_fill((start < free.start) | (start >= free.stop), torch.inf)


def query_block_keeps(q, k, config, **scoring):
    """[kv_heads, length] bool: the tokens that the query block q [n, heads, dim] may attend to."""
    context = len(k) - len(q) + 1
    count = budget_at(config, context, "prefill_budget") // BLOCK
    best = query_block_scores(q, k, config, **scoring).topk(count).indices
    kept = (best[:, :, None] == torch.arange(len(k), device=k.device) // BLOCK).any(1)
    return kept | is_blind(q[-1], k, config, context, scoring.get("scale"))[:, None]
