"""The variants of latent attention that are refused from their config, with no engine."""

from types import SimpleNamespace

import pytest

from nsa_vllm._latent_models import check_model


def model_config(architecture, is_hybrid=False):
    text = SimpleNamespace(linear_attn_config={})
    return SimpleNamespace(architecture=architecture, is_hybrid=is_hybrid, hf_text_config=text)


@pytest.mark.parametrize(
    ("architecture", "is_hybrid", "has_dsa"),
    [
        ("KimiK3ForConditionalGeneration", True, False),
        ("KimiLinearForCausalLM", True, True),
        ("Glm5NextForCausalLM", True, True),
        ("HYV4FlashForCausalLM", False, True),
        ("HYV4VLForConditionalGeneration", False, True),
    ],
)
def test_a_variant_is_refused_by_name(architecture, is_hybrid, has_dsa):
    with pytest.raises(ValueError, match=f"{architecture}: choose another --attention-backend"):
        check_model(model_config(architecture, is_hybrid), has_dsa, None)


def test_hy4_takes_mtp_and_not_dfly():
    model = model_config("HYV4ForCausalLM")
    check_model(model, True, SimpleNamespace(method="mtp"))
    with pytest.raises(ValueError, match="DFly drafts: use MTP"):
        check_model(model, True, SimpleNamespace(method="dfly"))
