"""What the lossless mode makes of vLLM's arguments, before any model is loaded."""

import pytest
import transformers
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models import registry

from nsa_vllm._settings import settings_of
from support.models import TINY

pytestmark = pytest.mark.host

NGRAM = {"method": "ngram", "num_speculative_tokens": 3}
MIMO = {"kind": "qwen2", "architecture": "MiMoForCausalLM"}
MIMO["model"] = TINY | {"num_nextn_predict_layers": 1}
QWEN3_NEXT = {"kind": "qwen3_next", "architecture": "Qwen3NextForCausalLM"}
QWEN3_NEXT["model"] = TINY | {"num_hidden_layers": 4, "num_nextn_predict_layers": 1}
MTP = {"method": "mtp", "num_speculative_tokens": 3}


@pytest.fixture
def configure(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_run_in_subprocess", lambda function: function())  # as no GPU

    def create(settings, kind="qwen3", architecture="Qwen3ForCausalLM", model=TINY, **arguments):
        config = transformers.AutoConfig.for_model(kind, architectures=[architecture], **model)
        config.get_text_config().max_position_embeddings = 8192
        config.save_pretrained(tmp_path)
        usual = dict(attention_backend="nsa_rocm", skip_tokenizer_init=True, max_model_len=8192)
        usual["additional_config"] = {"nsa_rocm": settings} if settings else {}
        return EngineArgs(str(tmp_path), **usual | arguments).create_engine_config()

    return create


def test_the_one_setting_sets_up_speculation(configure, monkeypatch):
    assert configure({"sparse": "decode"}).speculative_config is None
    assert configure({"sparse": "lossless", "drafts": 7}).num_speculative_tokens == 7
    assert configure({"sparse": "lossless"}, max_model_len=512).speculative_config is None
    monkeypatch.setenv("NSA_ROCM", '{"sparse": "lossless"}')
    assert configure(None).speculative_config.draft_sample_method == "probabilistic"
    assert configure(None, attention_backend="TRITON_ATTN").speculative_config is None


@pytest.mark.parametrize("model", [MIMO, QWEN3_NEXT], ids=["dense", "hybrid"])
def test_a_draft_head_keeps_vllms_own_speculation(configure, model):
    config = configure({"sparse": "lossless"}, **model, speculative_config=dict(MTP))
    assert (config.speculative_config.method, config.num_speculative_tokens) == ("mtp", 3)
    assert config.scheduler_config.scheduler_cls is None and settings_of(config).head == "MTP"
    with pytest.raises(ValueError, match='num_speculative_tokens: leave out "drafts"'):
        configure({"sparse": "lossless", "drafts": 3}, **model, speculative_config=dict(MTP))


def test_a_separate_draft_model_is_refused(configure, tmp_path):
    draft = {"method": "draft_model", "model": str(tmp_path), "num_speculative_tokens": 3}
    with pytest.raises(ValueError, match="does not work with the speculative method draft_model"):
        configure({"sparse": "lossless"}, speculative_config=draft)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"speculative_config": NGRAM}, "the speculative method ngram: give an MTP, EAGLE or"),
        ({"pipeline_parallel_size": 2}, "pipeline parallelism"),
        ({"enable_prompt_embeds": True}, "--enable-prompt-embeds"),
        ({"scheduler_cls": "their.Scheduler"}, "--scheduler-cls"),
        ({"runner": "pooling"}, "a model that generates no text"),
        ({"kind": "falcon_h1", "architecture": "FalconH1ForCausalLM"}, "state-space layers"),
    ],
)
def test_what_cannot_work_is_refused_by_name(configure, arguments, cause):
    with pytest.raises(ValueError, match=f'"lossless" does not work with {cause}'):
        configure({"sparse": "lossless"}, **arguments)
