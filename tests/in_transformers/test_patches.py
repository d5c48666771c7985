"""`register` stops unless every patch of transformers is in effect."""

import pkgutil
import re

import pytest
import torch
import transformers

import nsa_transformers
from nsa_backend import _patching
from nsa_transformers._patches import NEEDED, PATCHES
from support.models import checkpoint, prompts

each_patch = pytest.mark.parametrize(
    "patch", PATCHES, ids=lambda patch: patch.target.split(".")[-1]
)


def place_of(target):
    module, _, path = target.partition(":")
    owner, _, name = path.rpartition(".")
    return pkgutil.resolve_name(f"{module}:{owner}"), name


@each_patch
@pytest.mark.parametrize("is_first_call", [True, False])
def test_a_target_that_is_gone_is_named(monkeypatch, patch, is_first_call):
    monkeypatch.delattr(*place_of(patch.target))
    if is_first_call:
        monkeypatch.delitem(_patching._installed, patch)
    with pytest.raises(RuntimeError, match=re.escape(f"{patch.target} to {patch.reason}")):
        nsa_transformers.register()


@each_patch
def test_a_patch_that_was_undone_is_named(monkeypatch, patch):
    owner, name = place_of(patch.target)
    monkeypatch.setattr(owner, name, getattr(owner, name).__wrapped__)
    with pytest.raises(RuntimeError, match=re.escape(patch.target) + ".*has replaced it"):
        nsa_transformers.register()


@pytest.mark.parametrize("target", [f"{key}:{name}" for key in NEEDED for name in NEEDED[key]])
def test_a_name_that_is_gone_is_named(monkeypatch, target):
    monkeypatch.delattr(*place_of(target))
    with pytest.raises(RuntimeError, match=re.escape(target.replace(":", "."))):
        nsa_transformers.register()


@pytest.mark.parametrize("release", ["4.57.1", "6.0.0", "50.1"])
def test_another_major_release_is_refused_unless_it_is_allowed(monkeypatch, release):
    monkeypatch.setattr(_patching, "version", lambda _: release)
    monkeypatch.delenv("NSA_ROCM_ALLOW_UNTESTED", raising=False)
    with pytest.raises(RuntimeError, match=f"transformers {release}.*NSA_ROCM_ALLOW_UNTESTED=1"):
        nsa_transformers.register()
    monkeypatch.setenv("NSA_ROCM_ALLOW_UNTESTED", "1")
    nsa_transformers.register()


def test_a_model_with_another_attention_is_left_alone(tmp_path):
    """It may have an attention of its own, and padding on the right, and it keeps its own cache."""
    model, ids = checkpoint(tmp_path, "bloom"), torch.tensor(prompts(9, 9))
    mask = torch.tensor([[1] * 9, [1] * 7 + [0] * 2])
    result = model.generate(
        ids, attention_mask=mask, max_new_tokens=1, return_dict_in_generate=True
    )
    (cache,) = (each for each in result.values() if isinstance(each, transformers.Cache))
    assert {type(layer) for layer in cache.layers} == {transformers.cache_utils.DynamicLayer}
