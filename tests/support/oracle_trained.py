"""NSA and InfLLM-V2 in float64, from their definitions. Shares no code with the package.

Each function takes one sequence: q [n, heads, dim] are the last positions of k and v
[length, kv_heads, dim]. A config is read only for its public fields.
"""

import torch
import torch.nn.functional as F


def is_nsa(config):
    return hasattr(config, "block_count")


def block_of(config):
    return config.block_size if is_nsa(config) else 64


def count(config):
    """The blocks that a query keeps, the forced ones included."""
    return config.block_count if is_nsa(config) else config.topk + config.window_size // 64


def _positions(q, k):
    """[n, 1]"""
    return torch.arange(len(k) - len(q), len(k), device=q.device)[:, None]


def _window_means(x, size, stride):
    """The mean of each complete window, and the position of its last token."""
    last = torch.arange(len(x), device=x.device)[size - 1 :: stride]
    return x.double().unfold(0, size, stride).mean(-1) if len(last) else x[:0].double(), last


def _logits(q, k, seen, scale):
    """For each head in turn: it, its KV head, and its logits [n, keys].

    `seen` is [n, keys], or [n, kv_heads, keys].
    """
    heads, dim = q.shape[1:]
    q, k = q.double() * (dim**-0.5 if scale is None else scale), k.double()
    for head in range(heads):
        kv_head = head // (heads // k.shape[1])
        hidden = ~(seen if seen.ndim == 2 else seen[:, kv_head])
        yield head, kv_head, (q[:, head] @ k[:, kv_head].T).masked_fill_(hidden, -torch.inf)


def _weights(logits, log_total):
    """Zeros for a row with nothing in its total."""
    return (logits - log_total.nan_to_num(neginf=torch.inf)[:, None]).exp()


def _attend(q, k, v, seen, scale):
    v = v.double()
    out, log_total = v.new_empty(*q.shape[:2], v.shape[2]), v.new_empty(q.shape[:2])
    for head, kv_head, logits in _logits(q, k, seen, scale):
        log_total[:, head] = logits.logsumexp(1)
        out[:, head] = _weights(logits, log_total[:, head]) @ v[:, kv_head]
    return out, log_total


def _nsa_mass(q, k, block_size, blocks, scale):
    means, last = _window_means(k, block_size, block_size)
    mass = means.new_zeros(len(q), k.shape[1], blocks)
    for _, kv_head, logits in _logits(q, means, last <= _positions(q, k), scale):
        mass[:, kv_head, : len(means)] += _weights(logits, logits.logsumexp(1))
    return mass


def _infllm_mass(q, k, blocks, scale):
    t = _positions(q, k)
    (fine, fine_last), (coarse, coarse_last) = _window_means(k, 32, 16), _window_means(k, 128, 64)
    mass = fine.new_zeros(len(q), k.shape[1], 4 * blocks)
    by_head = _logits(q, fine, fine_last <= t, scale), _logits(q, coarse, coarse_last <= t, scale)
    for (_, kv_head, logits), (_, _, coarse_logits) in zip(*by_head, strict=True):
        mass[:, kv_head, : len(fine)] += _weights(logits, coarse_logits.logsumexp(1))
    return F.max_pool1d(mass, kernel_size=5, stride=4, padding=1)


def scores(q, k, config, scale=None):
    """[n, kv_heads, blocks]: inf for a block that must be kept, and -inf for a future one."""
    t, size = _positions(q, k), block_of(config)
    block = torch.arange(-(-len(k) // size), device=q.device)
    behind = t // size - block
    if not is_nsa(config):
        mass = _infllm_mass(q, k, len(block), scale)
        forced = (block < config.init_blocks) | (behind <= config.window_size // 64)
        forced |= t + 1 < config.dense_len
    else:
        mass = _nsa_mass(q, k, size, len(block), scale)
        forced = behind == 0 if config.force_current_only else (block == 0) | (behind <= 1)
    return mass.masked_fill(forced[:, None], torch.inf).masked_fill(behind[:, None] < 0, -torch.inf)


def chosen(scores, config):
    """[n, kv_heads, blocks] bool. On a tie the lower block wins."""
    rank = scores.argsort(dim=-1, descending=True, stable=True).argsort(-1)
    return scores.isposinf() | ((rank < count(config)) & scores.isfinite())


def selected(q, k, v, kept, block_size, scale=None):
    """Causal attention within the blocks `kept`, and its log-sum-exp [n, heads]."""
    key = torch.arange(len(k), device=q.device)
    seen = kept[:, :, key // block_size] & (key <= _positions(q, k))[:, None]
    return _attend(q, k, v, seen, scale)


def compressed(q, k, v, block_size, scale=None, means_dtype=torch.float64):
    """Attention to the means of the blocks that are complete, and its log-sum-exp."""
    (k_means, last), (v_means, _) = (_window_means(x, block_size, block_size) for x in (k, v))
    return _attend(
        q, k_means.to(means_dtype), v_means.to(means_dtype), last <= _positions(q, k), scale
    )


def nsa(q, k, v, gates, config, scale=None, kept=None, means_dtype=torch.float64):
    """gates [n, heads, 3] weigh the compressed, selected and window branches.

    The means are rounded to `means_dtype`, as a cache holds them and as they are in training.
    """
    if kept is None:
        kept = chosen(scores(q, k, config, scale), config)
    distance = _positions(q, k) - torch.arange(len(k), device=q.device)
    branches = (
        compressed(q, k, v, config.block_size, scale, means_dtype),
        selected(q, k, v, kept, config.block_size, scale),
        _attend(q, k, v, (distance >= 0) & (distance < config.window), scale),
    )
    return sum(gates[:, :, i, None].double() * out for i, (out, _) in enumerate(branches))


def infllm(q, k, v, config, scale=None, kept=None):
    if kept is None:
        kept = chosen(scores(q, k, config, scale), config)
    return selected(q, k, v, kept, 64, scale)[0]
