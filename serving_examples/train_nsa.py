#!/usr/bin/env python3
"""Train a tiny NSA model to recall facts, and then check that a server recalls them as it does.

    ./train_nsa.py train FOLDER     needs a GPU and flash-linear-attention
    ./nsa_checkpoint.sh FOLDER --skip-tokenizer-init
    ./train_nsa.py ask

A document hides one fact for each key, among filler. A fact is one token, and says which key comes
next. Given a key, the model must go on with the next, hop after hop. A block's mean blurs the four
or so facts in it, and most facts lie outside the window. So recall needs the selected branch.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import requests
import torch
import torch.nn.functional as F

KEYS, DOCUMENT, HOPS = 64, 960, 8
FILLER, FIRST_FACT = KEYS, 2 * KEYS  # the tokens: keys, as many fillers, and then the facts
QUESTIONS = 64  # after each document of the training data
MODEL = dict(
    vocab_size=FIRST_FACT + KEYS * KEYS,
    hidden_size=256,
    num_hidden_layers=1,
    num_heads=16,
    num_kv_heads=1,
    head_dim=128,
    block_size=64,
    block_counts=8,
    window_size=32,
    rope_theta=1e9,
)
_SELECTED = 1  # among a head's three gates


class Documents(NamedTuple):
    tokens: torch.Tensor  # [documents, DOCUMENT]
    keys: torch.Tensor  # [documents, KEYS]: those that have a fact, once for each copy of it
    next_key: torch.Tensor  # [documents, KEYS]


def draw_documents(count: int, random: torch.Generator, distinct: int = KEYS) -> Documents:
    """With fewer `distinct` facts than keys, each of them is repeated."""
    options = {"generator": random, "device": random.device}
    next_key = torch.randint(KEYS, (count, KEYS), **options)
    shuffled = torch.rand(count, KEYS, **options).argsort()
    keys = shuffled[:, torch.arange(KEYS, device=random.device) % distinct]
    facts = FIRST_FACT + keys * KEYS + next_key.gather(1, keys)
    places = torch.rand(count, DOCUMENT, **options).argsort()[:, :KEYS]
    filler = torch.randint(FILLER, FIRST_FACT, (count, DOCUMENT), **options)
    return Documents(filler.scatter(1, places, facts), keys, next_key)


def lesson(progress: float, count: int, random: torch.Generator) -> tuple[torch.Tensor, ...]:
    """Documents with questions after them, and the answers.

    One fact among 960 tokens is too faint to learn from. So the first documents repeat two facts,
    and there are more and more until, halfway through the training, every key has its own.
    """
    distinct = min(round(2 * (KEYS / 2) ** (2 * progress)), KEYS)
    tokens, keys, next_key = draw_documents(count, random, distinct)
    picks = torch.randint(KEYS, (count, QUESTIONS), generator=random, device=random.device)
    asked = keys.gather(1, picks)
    return torch.cat([tokens, asked], 1), next_key.gather(1, asked)


def exam() -> tuple[torch.Tensor, torch.Tensor]:
    """Prompts that training never saw, each a document and a key, and their `next_key`."""
    random = torch.Generator().manual_seed(1)
    tokens, _, next_key = draw_documents(256, random)
    return torch.cat([tokens, torch.randint(KEYS, (256, 1), generator=random)], 1), next_key


def recall(answers: torch.Tensor) -> float:
    """The share of the hops [prompts, HOPS] that rightly follow the token before them."""
    prompts, next_key = exam()
    asked = torch.cat([prompts[:, -1:], answers[:, :-1]], 1)
    right = (asked < KEYS) & (next_key.gather(1, asked % KEYS) == answers)
    return right.float().mean().item()


def _window_branch(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, window_size: tuple[int, int]
) -> torch.Tensor:
    """flash-linear-attention leaves this branch to flash-attn, which this spares installing."""
    band = q.new_ones(q.shape[1], q.shape[1], dtype=torch.bool).tril().triu(-window_size[0])
    by_head = (x.expand_as(q).transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(*by_head, band).transpose(1, 2)


def new_model() -> torch.nn.Module:
    """A fact's embedding is fixed, with half for each of its keys, so that a minute is enough."""
    import fla.ops.nsa.parallel
    from fla.models.nsa import NSAConfig, NSAForCausalLM

    fla.ops.nsa.parallel.flash_attn_func = _window_branch
    torch.manual_seed(0)
    model = NSAForCausalLM(NSAConfig(**MODEL, bos_token_id=None, eos_token_id=None))
    table = model.get_input_embeddings().weight.requires_grad_(False).normal_()
    this, following = torch.randn(2, KEYS, table.shape[1] // 2)
    table[FIRST_FACT:] = torch.cat([this.repeat_interleave(KEYS, 0), following.repeat(KEYS, 1)], 1)
    return model.cuda()


def last_logits(model: torch.nn.Module, tokens: torch.Tensor, count: int) -> torch.Tensor:
    return model.lm_head(model.model(tokens, use_cache=False)[0][:, -count:]).float()


def train(model: torch.nn.Module, steps: int = 1500, batch: int = 32) -> None:
    optimiser = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, max_lr=1e-3, total_steps=steps, pct_start=0.1, cycle_momentum=False
    )
    random = torch.Generator("cuda").manual_seed(0)
    for step in range(1, steps + 1):
        tokens, answers = lesson(step / steps, batch, random)
        with torch.autocast("cuda", torch.bfloat16):
            logits = last_logits(model, tokens, QUESTIONS)
        loss = F.cross_entropy(logits.flatten(0, 1), answers.flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)


@torch.no_grad()
def own_answers(model: torch.nn.Module) -> torch.Tensor:
    tokens = exam()[0].cuda()
    for _ in range(HOPS):
        best = [last_logits(model, part, 1).argmax(2) for part in tokens.split(32)]
        tokens = torch.cat([tokens, torch.cat(best)], 1)
    return tokens[:, -HOPS:].cpu()


def close_selected_gates(model: torch.nn.Module) -> None:
    def close(module: torch.nn.Module, inputs: object, logits: torch.Tensor) -> None:
        logits[..., _SELECTED::3] = -torch.inf

    for layer in model.model.layers:
        layer.attn.g_proj.register_forward_hook(close)


def served_answers(url: str) -> torch.Tensor:
    body = {"prompt": exam()[0].tolist(), "max_tokens": HOPS, "temperature": 0}
    body |= {"ignore_eos": True, "return_token_ids": True}
    response = requests.post(f"{url}/v1/completions", json=body)
    response.raise_for_status()
    return torch.tensor([choice["token_ids"] for choice in response.json()["choices"]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("train").add_argument("folder", type=Path)
    commands.add_parser("ask").add_argument("--url", default="http://127.0.0.1:8000")
    options = parser.parse_args()
    if options.command == "ask":
        print(f"recall of the server: {recall(served_answers(options.url)):.1%}")
        return
    train(model := new_model())
    model.bfloat16().eval().save_pretrained(options.folder)
    print(f"recall in flash-linear-attention: {recall(own_answers(model)):.1%}")
    close_selected_gates(model)
    print(f"recall with the selected branch's gate at zero: {recall(own_answers(model)):.1%}")


if __name__ == "__main__":
    main()
