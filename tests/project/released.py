"""The stored samples of the file formats, and the command, run in this process."""

import json
import runpy
import sys
from pathlib import Path
from unittest import mock

RELEASED = Path(__file__).parents[1] / "data" / "released"


def released(name):
    return json.loads((RELEASED / f"{name}.json").read_text())


def command(*arguments):
    """Runs `python -m nsa_backend`, and returns its exit status."""
    with mock.patch.object(sys, "argv", ["nsa-rocm", *map(str, arguments)]):
        try:
            runpy.run_module("nsa_backend", run_name="__main__")
        except SystemExit as end:
            return end.code or 0
    return 0


def save_model(**config):
    """A config, and a tokenizer whose tokens are bytes, in the folder "model"."""
    import tokenizers
    import transformers

    inner = tokenizers.Tokenizer(tokenizers.models.BPE({chr(n): n for n in range(256)}, []))
    inner.decoder = tokenizers.decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner).save_pretrained("model")
    sizes = {"vocab_size": 256, "num_hidden_layers": 4, "max_position_embeddings": 8192}
    Path("model/config.json").write_text(json.dumps({"model_type": "llama"} | sizes | config))
