"""vLLM's fusions on ROCm, whose patterns match every layer once any one layer asks for them."""

from unittest import mock

import pytest
from vllm.compilation.passes import pass_manager
from vllm.config import PassConfig
from vllm.platforms import current_platform

from support.vllm_layers import attention, current_config

PASSES = {
    "fuse_rope_kvcache": "RopeKVCacheFusionPass",
    "fuse_qk_norm_rope_kvcache": "QkNormRopeKvCacheFusionPass",
    "fuse_attn_quant": "AttnQuantFusionPass",
}
BESIDE = "SplitCoalescingPass", "ScatterSplitReplacementPass", "MLAAttnQuantFusionPass"


@pytest.mark.parametrize("flag", PASSES)
def test_no_fusion_reaches_a_model_that_has_one_of_our_layers(monkeypatch, flag):
    """The passes need vLLM's compiled ops, so stand-ins note that they are made."""
    for name in *PASSES.values(), *BESIDE:
        monkeypatch.setattr(pass_manager, name, mock.Mock(), raising=False)
    fusion = getattr(pass_manager, PASSES[flag])
    with current_config(monkeypatch, {}) as config:
        others = {name: False for name in vars(PassConfig()) if name.startswith(("fuse", "enable"))}
        with mock.patch.object(current_platform, "is_rocm", return_value=True):
            config.compilation_config.pass_config = PassConfig(**others | {flag: True})
        pass_manager.PostGradPassManager().configure(config)
        assert fusion.call_count == 1
        attention()
        pass_manager.PostGradPassManager().configure(config)
        assert fusion.call_count == 1
