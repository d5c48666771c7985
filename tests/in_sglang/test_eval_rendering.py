"""`nsa-rocm eval --prompts` has a real SGLang server render the user's requests."""

import pytest

from conftest import SGLANG_ANYWHERE, SGLANG_ON_CPU
from nsa_backend._tools.evaluation.rendering import Wanted, render_requests
from nsa_backend._tools.text import encode
from support import forked
from support.models import checkpoint
from tools.test_eval_prompts import ASKED, ASKING, BATCH, ONCE, TEMPLATE, chat_tokenizer, read

pytestmark = [pytest.mark.engine, pytest.mark.host]


def test_requests_are_rendered_with_the_servers_template(tmp_path):
    (tokenizer := chat_tokenizer("The model's own")).save_pretrained(model := tmp_path / "model")
    checkpoint(model, "qwen3")
    (template := tmp_path / "strict.jinja").write_text(TEMPLATE)
    arguments = [f"--chat-template={template}", "--context-length=200", "--max-total-tokens=4096"]
    arguments += [*SGLANG_ANYWHERE, *SGLANG_ON_CPU]
    prompts = ONCE, encode(tokenizer, ONCE), ONCE * 99
    lines = [{"messages": ASKING}, {"body": BATCH}, *({"prompt": prompt} for prompt in prompts)]
    wanted = Wanted(requests=9, new_tokens=4, shortest=6)
    with forked.SglangServer.for_rendering(str(model), arguments, tmp_path / "log") as server:
        found = render_requests(server, "file", read(tmp_path, lines), wanted)
        with pytest.raises(ValueError, match=r"(?s)line 1: the server refuses it: .*role"):
            render_requests(
                server, "file", read(tmp_path, [{"messages": [{"role": "robot"}]}]), wanted
            )
    texts = [tokenizer.decode(each.turns[0].tokens) for each in found.usable]
    assert (texts, found.too_long) == ([ASKED, ASKED, f"<s>{ONCE}", ONCE], [5])
