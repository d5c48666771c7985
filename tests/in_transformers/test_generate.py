"""`attn_implementation="nsa_rocm"`, against transformers' eager attention."""

import copy
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import nsa_transformers
from nsa_backend import PagedKVCache, SparseConfig
from nsa_transformers import _cache
from support.families import FAMILIES, SELECTION
from support.models import (
    TINY,
    Completion,
    checkpoint,
    make_sparse,
    prompts,
)
from support.ties import assert_greedy_but_for_ties

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SPARSE = SparseConfig(**SELECTION)


def pair(folder, kind, **config):
    """One checkpoint, with transformers' attention and with ours."""
    theirs, load = checkpoint(folder, kind, **config), transformers.AutoModelForCausalLM
    return theirs.to(DEVICE), load.from_pretrained(folder, attn_implementation="nsa_rocm").to(
        DEVICE
    )


def padded(batch, side="left"):
    ids = pad_sequence(list(map(torch.tensor, batch)), True, padding_side=side).to(DEVICE)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def generate(model, inputs, new_tokens=12, **options):
    options |= {"max_new_tokens": new_tokens, "eos_token_id": None, "do_sample": False}
    return model.generate(**inputs, **options, return_dict_in_generate=True, output_logits=True)


def assert_same(ours, theirs):
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-3, rtol=0)


def cache_of(result):
    """Its name, which differs between releases of transformers, and the cache."""
    return next((k, v) for k, v in result.items() if isinstance(v, transformers.Cache))


def completions(batch, result):
    best = torch.stack(result.logits, 1).log_softmax(-1).amax(-1)
    tokens = result.sequences[:, -len(result.logits) :]
    return list(map(Completion, batch, tokens.tolist(), best.tolist()))


@pytest.mark.filterwarnings("error:nsa_rocm copies")
@pytest.mark.parametrize("kind", FAMILIES)
def test_a_left_padded_batch(tmp_path, kind):
    theirs, ours = pair(tmp_path, kind, **FAMILIES[kind])
    inputs = padded(prompts(120, 1, 58))
    assert_same(generate(ours, inputs), generate(theirs, inputs))


@pytest.mark.parametrize("kind", sorted(FAMILIES.keys() - {"gemma2", "gemma4_text", "gpt_oss"}))
def test_sparse_decode_in_a_padded_batch_is_the_oracles(tmp_path, kind):
    """The oracle has no padding. Only the second layer selects, and the pages grow on the way."""
    theirs, ours = pair(tmp_path, kind, **FAMILIES[kind])
    batch = prompts(700, 600)
    exact = generate(ours, padded(batch), 7)
    nsa_transformers.register(SPARSE, exact_layers=1)
    sparse = generate(ours, padded(batch), 7)
    assert (sparse.logits[1] - exact.logits[1]).abs().amax(1).min() > 0.01
    for prompt, completion in zip(batch, completions(batch, sparse), strict=True):
        make_sparse(theirs.cpu(), SPARSE, len(prompt), layers=[1])
        assert_greedy_but_for_ties(theirs, [completion])


def assert_only_generated_tokens_select(theirs, ours, prompt, **options):
    nsa_transformers.register(SPARSE, exact_layers=0)
    found = completions([prompt], generate(ours, padded([prompt]), 14, **options))
    make_sparse(theirs.cpu(), SPARSE, len(prompt))
    assert_greedy_but_for_ties(theirs, found)


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.filterwarnings("ignore:nsa_rocm copies")
def test_a_negative_prompt_is_a_prompt_too(tmp_path, use_cache):
    """It is longer than the other. At a scale of 0, the scores are its logprobs alone."""
    theirs, ours = pair(tmp_path, "llama")
    nsa_transformers.register(SPARSE, exact_layers=0)
    prompt, negative = prompts(600, 640)
    options = {"guidance_scale": 0.0, "negative_prompt_ids": padded([negative])["input_ids"]}
    result = generate(ours, padded([prompt]), 4, use_cache=use_cache, output_scores=True, **options)
    result.logits = result.scores
    make_sparse(theirs.cpu(), SPARSE, len(negative))
    assert_greedy_but_for_ties(theirs, completions([negative], result))


@pytest.mark.parametrize("options", [{"prefill_chunk_size": 448}, {"use_cache": False}], ids=str)
def test_a_prompt_is_exact_however_it_is_split(tmp_path, options):
    """The last chunk has 4 tokens. With no cache, each step has the prompt and what followed."""
    assert_only_generated_tokens_select(*pair(tmp_path, "llama"), *prompts(900), **options)


def test_drafts_select_however_many_there_are(tmp_path):
    """The assistant is the same model, so its 12 drafts stand. They share the prompt's step."""
    theirs, ours = pair(tmp_path, "llama")
    assistant = copy.deepcopy(ours)
    assistant.generation_config.update(
        num_assistant_tokens=12,
        num_assistant_tokens_schedule="constant",
        assistant_confidence_threshold=0.0,
    )
    steps = []
    ours.lm_head.register_forward_hook(lambda _, given, logits: steps.append(logits.shape[1]))
    assert_only_generated_tokens_select(theirs, ours, *prompts(900), assistant_model=assistant)
    assert steps[0] == 13


@pytest.mark.parametrize("prefill", [False, True])
def test_a_short_second_turn_is_a_prompt_too(tmp_path, prefill):
    """One row's turn has 4 tokens. Chunks as short as these are exact in sparse prefill too."""
    theirs, ours = pair(tmp_path, "llama")
    nsa_transformers.register(replace(SPARSE, prefill=prefill), exact_layers=0)
    old, new = padded(prompts(700, 700)), padded(prompts(30, 4, seed=1))
    both, results = {name: torch.cat([old[name], new[name]], 1) for name in old}, []
    for model in ours, theirs:
        name, cache = cache_of(generate(model, old, 1))
        results.append(generate(model, both | {name: cache}, 1))
    assert_same(*results)


def test_a_step_writes_its_own_tokens_and_the_pages_seldom_move(tmp_path):
    _, ours = pair(tmp_path, "llama", num_hidden_layers=1)
    with (
        mock.patch.object(_cache, "write_kv", wraps=_cache.write_kv) as write,
        mock.patch.object(PagedKVCache, "allocate", wraps=PagedKVCache.allocate) as allocate,
    ):
        generate(ours, padded(prompts(500, 9)), 150)
    assert [len(call.args[3]) for call in write.call_args_list] == [1000] + [2] * 149
    assert allocate.call_count == 2


@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ((62, 20), {"num_beams": 3}),
        ((62, 20), {"use_cache": False}),
        ((150, 20), {"prefill_chunk_size": 50}),
        ((400,), {"prompt_lookup_num_tokens": 3}),
    ],
    ids=lambda value: next(iter(value)),
)
def test_other_ways_to_generate(tmp_path, lengths, options):
    theirs, ours = pair(tmp_path, "llama")
    inputs = padded(prompts(*lengths))
    assert_same(generate(ours, inputs, **options), generate(theirs, inputs, **options))


def test_a_second_turn_continues_a_copy_of_the_cache(tmp_path):
    """The second turn's padding lies in the middle."""
    results, more = [], padded(prompts(30, 4, seed=1))
    for model in pair(tmp_path, "llama"):
        first = generate(model, padded(prompts(20, 50)))
        ids = torch.cat([first.sequences, more["input_ids"]], 1)
        mask = torch.cat([(first.sequences != 0).long(), more["attention_mask"]], 1)
        mask[:, 50:62] = 1
        name, cache = cache_of(first)
        inputs = {"input_ids": ids, "attention_mask": mask, name: copy.deepcopy(cache)}
        results.append(generate(model, inputs))
    assert_same(*results)
    mask[1, 3] = 0
    with pytest.raises(ValueError, match="attention_mask has changed for tokens that are"):
        generate(model, inputs | {name: cache})


def test_a_cache_of_the_users_is_right_and_warns_that_it_is_copied(tmp_path):
    theirs, ours = pair(tmp_path, "llama")
    inputs = padded(prompts(70, 9))
    expected = generate(theirs, inputs)
    with pytest.warns(match="nsa_rocm copies this cache"):
        found = generate(ours, inputs | {cache_of(expected)[0]: transformers.DynamicCache()})
    assert_same(found, expected)


def two_turns(model, first_mode, second_mode):
    """The logits of a second turn, which is given the same tokens whatever the first one drew."""
    (ids,) = prompts(90)
    with first_mode():
        name, cache = cache_of(generate(model, padded([ids[:70]]), 1))
    with second_mode():
        return generate(model, padded([ids]) | {name: cache}, 1).logits[0]


def test_a_cache_that_was_made_in_inference_mode(tmp_path):
    models = pair(tmp_path, "llama")
    expected, found = (two_turns(model, torch.inference_mode, torch.no_grad) for model in models)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("turns", [(True, True), (True, False), (False, True)], ids=str)
def test_a_float32_model_under_autocast(tmp_path, turns):
    """It is as near to the float32 result as sdpa is, which rounds at other places."""
    theirs, ours = pair(tmp_path, "llama")
    exact = two_turns(theirs, nullcontext, nullcontext)
    theirs.set_attn_implementation("sdpa")
    modes = [partial(torch.autocast, DEVICE, torch.bfloat16, enabled=on) for on in turns]
    our_error, their_error = ((two_turns(model, *modes) - exact).norm() for model in (ours, theirs))
    assert our_error < 1.5 * their_error


@pytest.mark.compiles
def test_a_model_that_is_compiled_with_dynamic_shapes(tmp_path):
    theirs, ours = pair(tmp_path, "llama", num_hidden_layers=1)
    torch.compiler.reset()
    compiled = torch.compile(ours, dynamic=True, backend="aot_eager")
    for inputs in padded(prompts(30, 30)), padded(prompts(50, 21)):
        real = inputs["attention_mask"].bool()
        found, expected = (model(**inputs).logits[real] for model in (compiled, theirs))
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    ours.compile(dynamic=True, backend="aot_eager")  # in place, so that `generate` runs it
    assert_same(generate(ours, inputs, 3), generate(theirs, inputs, 3))


def test_a_forward_pass_with_padding_on_the_right(tmp_path):
    theirs, ours = pair(tmp_path, "gemma2", **FAMILIES["gemma2"])
    inputs = padded(prompts(90, 50), "right")
    real = inputs["attention_mask"].bool()
    found, expected = (model(**inputs).logits[real] for model in (ours, theirs))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"num_beams": 2}], ids=str)
def test_generate_refuses_to_continue_from_padding(tmp_path, options):
    _, ours = pair(tmp_path, "llama")
    with pytest.raises(ValueError, match=r"ends in padding.*pad on the left"):
        generate(ours, padded(prompts(40, 33), "right"), **options)


def test_a_window_in_every_layer(tmp_path):
    theirs, ours = pair(tmp_path, "mistral", sliding_window=40)
    inputs = padded(prompts(120, 35))
    assert_same(generate(ours, inputs), generate(theirs, inputs))


def test_an_encoder(tmp_path):
    inputs, config = padded(prompts(90, 50), "right"), transformers.BertConfig(**TINY)
    model = transformers.AutoModel.from_config(config).eval().to(DEVICE)
    expected = model(**inputs).last_hidden_state
    model.set_attn_implementation("nsa_rocm")
    with mock.patch.object(_cache, "write_kv", wraps=_cache.write_kv) as write:
        torch.testing.assert_close(model(**inputs).last_hidden_state, expected, atol=1e-4, rtol=0)
    assert write.call_count == 2


def test_what_would_be_wrong_is_refused(tmp_path):
    _, ours = pair(tmp_path, "mistral", sliding_window=40)
    inputs, ids = padded(prompts(60, 30)), padded(prompts(8))["input_ids"]
    gap = inputs["attention_mask"].index_fill(1, torch.tensor(50, device=DEVICE), 0)
    packed = torch.arange(8, device=DEVICE)[None] % 4
    for message, call in {
        "window would count the padding": lambda: generate(ours, inputs | {"attention_mask": gap}),
        "static cache": lambda: generate(ours, inputs, cache_implementation="static"),
        "packed sequences": lambda: ours(ids, position_ids=packed, use_cache=False),
        "and no other mask": lambda: ours(ids, attention_mask=ids.new_ones(1, 1, 8, 8)),
        "output_attentions": lambda: ours(ids, output_attentions=True),
        "no backward pass": torch.enable_grad()(lambda: ours(ids)),
        "exact_layers must be": lambda: nsa_transformers.register(SPARSE, -1),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_another_attention_cannot_read_our_cache(tmp_path):
    theirs, ours = pair(tmp_path, "llama")
    first = generate(ours, padded(prompts(20)))
    with pytest.raises(ValueError, match="outside nsa_rocm's attention"):
        generate(theirs, dict([("input_ids", first.sequences), cache_of(first)]))
