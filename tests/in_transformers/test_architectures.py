"""Every architecture of transformers either equals eager attention, or is refused by name.

`pytest -m sweep -rs` lists those that could not be built tiny, or that fail in eager itself.
"""

from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from torch.utils._pytree import tree_leaves

from nsa_transformers import _attention
from nsa_transformers._refusals import UnsupportedModel

from . import tiny

pytestmark = pytest.mark.filterwarnings("ignore")

KNOWN_TO_RUN = set(Path(__file__).with_name("known_to_run.txt").read_text().split())
"""These have equalled eager on our attention, so to refuse one of them is a fault."""


def forward(model):
    """The model's outputs, less those at padded positions, which mean nothing."""
    inputs = tiny.inputs_for(model)
    real = inputs.get("attention_mask")
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.arange(3, 23).view(2, 10)
    found = [
        x for x in tree_leaves(model(**inputs)) if torch.is_tensor(x) and x.is_floating_point()
    ]
    assert found and all(x.isfinite().any() for x in found), "it gives no numbers"
    padded = [real is not None and x.shape[:2] == real.shape for x in found]
    return [
        x[real.bool()] if has_padding else x for x, has_padding in zip(found, padded, strict=True)
    ]


def generate(model):
    options = dict(max_new_tokens=4, do_sample=False, num_beams=1, eos_token_id=None)
    options |= dict(return_dict_in_generate=True, output_logits=True)
    if model.config.is_encoder_decoder:
        options["decoder_start_token_id"] = 2
    result = model.generate(**tiny.inputs_for(model), **options)
    return [result.sequences, *result.logits]


def in_eager(kind):
    """A config that eager attention runs, its results, and why `generate` failed if it did."""
    causes = []
    for new_config in tiny.configs(kind):
        stage = "cannot be built tiny"
        try:
            model = tiny.build(kind, new_config(), "eager")
            stage = "fails in eager"
            expected = {forward: forward(model)}
        except Exception as error:
            causes.append(f"{kind} {stage}: {error!r:.200}")
            continue
        try:
            return (
                new_config,
                expected | ({generate: generate(model)} if model.can_generate() else {}),
                None,
            )
        except Exception as error:
            return new_config, expected, f"{kind} fails to generate in eager: {error!r:.200}"
    pytest.skip(causes[0])


def names_of(config):
    """The architecture's name, and those of its parts."""
    parts = [
        part for part in vars(config).values() if isinstance(part, transformers.PreTrainedConfig)
    ]
    return {config.model_type}.union(*map(names_of, parts)) - {""}


def outcome(kind):
    """Compare with eager. Give the cause of a refusal, or else how often our attention ran."""
    new_config, expected, failure = in_eager(kind)
    spy = mock.patch.object(_attention, "paged_attention", wraps=_attention.paged_attention)
    try:
        with spy as ours:
            model = tiny.build(kind, new_config(), "nsa_rocm")
            for run, results in expected.items():
                for found, result in zip(run(model), results, strict=True):
                    size = float(result.nan_to_num(0, 0, 0).abs().max())
                    torch.testing.assert_close(found, result, atol=2e-4 * size, rtol=0)
    except UnsupportedModel as refusal:
        subject, cause = str(refusal).split(": ", 1)
        assert subject.removeprefix("nsa_rocm cannot run ") in names_of(new_config())
        return cause
    if failure:
        pytest.skip(f"{failure}. Its forward pass equals eager's")
    return ours.call_count


@pytest.mark.sweep
@pytest.mark.parametrize("kind", sorted(tiny.CLASSES))
def test_every_architecture(kind):
    result = outcome(kind)
    if kind in KNOWN_TO_RUN:
        assert isinstance(result, int) and result > 0


@pytest.mark.parametrize("kind", ["deepseek_v3", "gpt2", "jamba", "mllama", "bart", "vit"])
def test_an_architecture_that_equals_eager(kind):
    calls = outcome(kind)
    assert isinstance(calls, int) and calls > 0


def test_an_architecture_with_no_attention():
    assert outcome("falcon_mamba") == 0


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("bloom", "BloomForCausalLM does not use transformers' attention interface"),
        ("git", "GitForCausalLM does not use transformers' attention interface"),
        ("doge", "it computes with its attention mask"),
        ("mt5", "its attention was given position_bias"),
        ("modernbert", "its mask is not causal"),
        ("moonshine", "it has heads of 16"),
    ],
)
def test_an_architecture_that_is_refused(kind, cause):
    assert outcome(kind).startswith(cause)
