"""Seeded random checkpoints, and what transformers makes of a server's output."""

import random
from typing import NamedTuple

import torch
import transformers

from nsa_backend._tools.engines import SglangServer
from support import oracle, oracle_sparse

TINY = dict(
    vocab_size=512,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=64,
    max_position_embeddings=4096,
    tie_word_embeddings=False,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
)


@torch.no_grad()
def randomise(model):
    """Weights keep activations near 1, so attention is far from uniform and its errors show."""
    for name, weight in model.named_parameters():
        if weight.ndim >= 2:
            gain = 1.5 if "q_proj" in name or "k_proj" in name else 1.0
            weight.normal_(std=gain * weight.shape[-1] ** -0.5)
        elif "sinks" in name:
            weight.copy_(weight.normal_(mean=3.0).bfloat16())  # as SGLang keeps them


def checkpoint(folder, kind, dtype=torch.float32, **config):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **TINY | config)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    randomise(model)
    for weight in model.parameters():  # not buffers: RoPE's frequencies must stay in float32
        weight.data = weight.data.to(dtype)
    model.save_pretrained(folder)
    return model.eval()


def draftable(folder, kind, **config):
    """A random model whose attention counts for less, so that many of its drafts are right."""
    model = checkpoint(folder, kind, **config)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data *= 0.25
    model.save_pretrained(folder)
    return model


def prompts(*lengths, seed=0):
    draw = random.Random(seed)
    return [draw.choices(range(3, TINY["vocab_size"]), k=length) for length in lengths]


class Completion(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]


def generate(server, batch, new_tokens, logprobs=True, **options):
    """`complete` for SGLang, and with each completion the tokens that its radix cache held."""
    sampling = {"max_new_tokens": new_tokens, "temperature": 0, "ignore_eos": True, **options}
    body = {"input_ids": batch, "sampling_params": sampling, "return_logprob": logprobs}
    results = []
    for prompt, reply in zip(batch, server.post("/generate", body), strict=True):
        assert len(reply["output_ids"]) == new_tokens
        facts = reply["meta_info"]
        own = [entry[0] for entry in facts.get("output_token_logprobs", [])]
        results.append((Completion(prompt, reply["output_ids"], own), facts["cached_tokens"]))
    return results


def complete(server, batch, new_tokens, **options):
    """Greedy completions of a batch of prompts."""
    if isinstance(server, SglangServer):
        return [completion for completion, _ in generate(server, batch, new_tokens, **options)]
    body = {"prompt": batch, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
    body |= {"logprobs": 1, "return_token_ids": True, "return_tokens_as_token_ids": True}
    choices = server.post("/v1/completions", body | options)["choices"]
    batch = [prompt for prompt in batch for _ in range(options.get("n", 1))]
    completions = [
        Completion(prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])
        for prompt, choice in zip(batch, choices, strict=True)
    ]
    assert all(len(completion.tokens) == new_tokens for completion in completions)
    return completions


@torch.no_grad()
def reference_logprobs(model, completion, **inputs):
    """[new tokens, vocabulary]: the model's prediction at each step of the completion."""
    tokens = torch.tensor([completion.prompt + completion.tokens[:-1]], device=model.device)
    logits = model(tokens, use_cache=False, **inputs).logits[0, len(completion.prompt) - 1 :]
    return logits.float().log_softmax(-1).cpu()


def assert_greedy(model, completions, tolerance=1e-3, **inputs):
    """The tokens are the model's greedy output, and the logprobs are its own."""
    for completion in completions:
        best = reference_logprobs(model, completion, **inputs).max(-1)
        assert completion.tokens == best.indices.tolist()
        torch.testing.assert_close(
            torch.tensor(completion.logprobs), best.values, atol=tolerance, rtol=0
        )


def make_sparse(model, config, prompt_len, layers=None, chunk=None, cache_dtype=None):
    """From now on the model's generated tokens attend as the oracle of sparse decode does.

    With `config.prefill` the prompt's select too, in every layer, in chunks of `chunk` tokens.
    Keys and values are rounded to `cache_dtype`, if there is one.
    """
    chunk = chunk or prompt_len
    query_blocks = [
        query_block
        for first in range(0, prompt_len, chunk)
        for query_block in oracle_sparse.query_blocks(config, first, min(first + chunk, prompt_len))
    ]

    def attention(module, query, key, value, mask, **options):
        q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
        k, v = (x.to(cache_dtype or x.dtype).to(x.dtype) for x in (k, v))
        keep = torch.ones(len(q), k.shape[1], len(k), dtype=torch.bool)
        scale, window = options["scaling"], options.get("sliding_window")
        if getattr(module, "use_rope", False):  # Llama 4's layers with RoPE are chunked
            part = torch.arange(len(k)) // module.config.attention_chunk_size
            keep &= (part[:, None] == part)[:, None]
        scoring = {"scale": scale, "softcap": options.get("softcap"), "sinks": options.get("s_aux")}
        out = oracle.attention(q, k, v, window=window, keep=keep, **scoring)
        for first, end in query_blocks:
            prefill = oracle_sparse.Prefill(q[first:end], k[:end], config, **scoring)
            out[first:end] = prefill.attention(v)[0]
        for end in range(prompt_len + 1, len(q) + 1):
            if (layers is None or module.layer_idx in layers) and oracle_sparse.selects(
                config, end
            ):
                decode = oracle_sparse.Decode(q[end - 1], k[:end], config, **scoring)
                out[end - 1] = decode.attention(v[:end])
        return out.to(q.dtype)[None], None

    transformers.AttentionInterface.register("sparse_oracle", attention)
    model.config.get_text_config()._attn_implementation = "sparse_oracle"
