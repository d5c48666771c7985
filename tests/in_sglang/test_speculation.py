"""Speculative decoding in a real server: on the CPU, or in graphs where there is a GPU."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from in_sglang.test_gpu import assert_graphs_replayed
from in_vllm.test_serve_features import SELECTION, SPARSE
from nsa_backend import SparseConfig
from nsa_sglang._chains import longest_paths
from support.models import (
    assert_greedy,
    complete,
    draftable,
    make_sparse,
    prompts,
    reference_logprobs,
)
from support.ties import assert_greedy_but_for_ties

pytestmark = pytest.mark.engine

ARGUMENTS = ["--skip-tokenizer-init", "--max-total-tokens=4096", "--dtype=float32"]
ARGUMENTS += ["--max-running-requests=4", "--speculative-num-draft-tokens=4"]
CHAIN = ["--speculative-num-steps=3", "--speculative-eagle-topk=1"]
LONG, NEW = 440, 80  # the drafts complete two blocks, and later tokens select from the first


def eagle_head(folder, model):
    """The model's first layer, fed the embeddings alone. It is right where the second adds little.

    A head has no input norm, so its projections scale the embeddings, whose norms are near 1.
    """
    layer, size = model.model.layers[0].state_dict(), model.config.hidden_size
    weights = {f"layers.0.{name}": layer[name] for name in layer if "input_layernorm" not in name}
    for name in (f"layers.0.self_attn.{part}_proj.weight" for part in "qkv"):
        weights[name] = weights[name] * size**0.5
    weights["fc.weight"] = torch.eye(size, 2 * size)
    folder.mkdir()
    save_file(weights, folder / "model.safetensors")
    changes = {"architectures": ["LlamaForCausalLMEagle"], "num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | changes))
    return folder


def verify_steps(server, prompt):
    sampling = {"max_new_tokens": NEW + 1, "temperature": 0, "ignore_eos": True}
    reply = server.post("/generate", {"input_ids": prompt, "sampling_params": sampling})
    return reply["meta_info"]["spec_verify_ct"]


@pytest.mark.parametrize("settings", [{}, SPARSE], ids=["exact", "sparse"])
@pytest.mark.parametrize("algorithm", ["NGRAM", "EAGLE"])
def test_greedy_output_is_that_without_speculation(serve_sglang, tmp_path, algorithm, settings):
    model, batch = draftable(tmp_path, "llama"), prompts(60, LONG)
    model.model.layers[1].mlp.down_proj.weight.data *= 0.1  # which the head cannot foresee
    model.save_pretrained(tmp_path)
    options = ["--speculative-ngram-max-bfs-breadth=1"]
    if algorithm == "EAGLE":
        options = [*CHAIN, f"--speculative-draft-model-path={eagle_head(tmp_path / 'head', model)}"]
    options += [f"--speculative-algorithm={algorithm}", *ARGUMENTS]
    server = serve_sglang(tmp_path, *options, settings=settings)
    # The second time, the n-grams know the answers, and the radix cache has the pages.
    short, long, short_again, long_again = complete(server, batch, NEW) + complete(
        server, batch, NEW
    )
    assert verify_steps(server, batch[1]) < NEW
    if torch.cuda.is_available():
        assert_graphs_replayed(server)
    assert_greedy(model, [short, short_again])
    if settings:
        assert server.sparse_queries() > 3 * NEW  # rejected drafts count too
        make_sparse(model, SparseConfig(**SELECTION), LONG)
    assert_greedy_but_for_ties(model, [long, long_again])


def test_a_draft_model_is_accepted_as_often_as_in_transformers(serve_sglang, tmp_path):
    """The output cannot show a fault in the draft's attention, but the acceptance does.

    The model drafts for itself. It is not always right, since SGLang hides the first token from it.
    """
    options = "--speculative-algorithm=STANDALONE", f"--speculative-draft-model-path={tmp_path}"
    model = draftable(tmp_path, "llama")
    server = serve_sglang(tmp_path, *ARGUMENTS, *CHAIN, *options)
    for completion in complete(server, prompts(61, 127), NEW + 1):
        assert_greedy(model, [completion])
        guesses = reference_logprobs(model, completion._replace(prompt=completion.prompt[1:]))
        right = (guesses.argmax(1) == torch.tensor(completion.tokens)).int()
        steps, done = 0, 1
        while done <= NEW:
            steps, done = steps + 1, done + 1 + int(right[done : done + 3].cumprod(0).sum())
        assert verify_steps(server, completion.prompt) == steps < NEW / 2


def test_a_tree_of_n_grams_becomes_its_longest_path():
    tree = [[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]]
    padding = [[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 0, 1]]
    drafts = np.array([5, 6, 7, 8, 9, 0, 0, 0]), np.array([tree, padding]).ravel()
    tokens, masks = longest_paths(lambda worker: drafts, SimpleNamespace(draft_token_num=4))
    assert tokens.tolist() == [5, 7, 8, 0, 9, 0, 0, 0]
    assert (masks.reshape(2, 4, 4) == np.tri(4)).all()
