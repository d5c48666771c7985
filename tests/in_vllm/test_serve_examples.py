"""What the servers that start through serving_examples/ cannot show, since tests override it."""

import json
import re
import runpy
from types import SimpleNamespace

import pytest
import torch
from prometheus_client import REGISTRY

from nsa_backend._serving import Metrics
from nsa_backend._serving.provenance import describe
from nsa_backend._serving.settings import SETTINGS_KEY, ServerConfig
from support.examples import FOLDER, arguments_for


def options_of(script):
    _, _, *arguments = arguments_for("vllm", script, "MODEL")
    return dict(zip(arguments[::2], arguments[1::2], strict=True))


@pytest.mark.parametrize(
    "script", ["exact_mi300x", "lossless", "sparse_decode", "fp8_tensor_parallel", "nsa_checkpoint"]
)
def test_a_server_is_ours_and_private(script):
    assert options_of(f"{script}.sh").items() >= {
        ("--attention-backend", "nsa_rocm"),
        ("--host", "127.0.0.1"),
    }


def test_the_sparse_settings_are_valid():
    settings = json.loads(options_of("sparse_decode.sh")["--additional-config"])[SETTINGS_KEY]
    assert describe(ServerConfig.load(settings, None)).startswith("sparse decode")


def test_the_lossless_example_is_lossless():
    settings = re.search(r"'(.*)'", (FOLDER / "lossless.sh").read_text().split("export")[1])
    assert ServerConfig.load(None, settings[1]).mode == "lossless"


def test_sglangs_example_is_private_and_sparse():
    _, _, *arguments = arguments_for("sglang", "sglang_sparse_decode.sh", "MODEL")
    assert arguments[:4] == ["--attention-backend", "nsa_rocm", "--host", "127.0.0.1"]
    settings = re.search(
        r"'(.*)'", (FOLDER / "sglang_sparse_decode.sh").read_text().split("export")[1]
    )
    assert describe(ServerConfig.load(None, settings[1])).startswith("sparse decode")


@pytest.mark.parametrize("file", ["dashboard.json", "alerts.yml"])
def test_monitoring_names_series_that_exist(file):
    Metrics(ServerConfig.load({"sparse": "decode"}, None).method, "model")
    samples = [sample for family in REGISTRY.collect() for sample in family.samples]
    text = (FOLDER / "monitoring" / file).read_text().replace("\\", "")
    names, reasons = re.findall(r"nsa_rocm_\w+", text), re.findall(r'reason="(\w+)"', text)
    assert names and set(names) <= {sample.name for sample in samples}
    assert bool(reasons) == ("reason=" in text)
    assert set(reasons) <= {sample.labels.get("reason") for sample in samples}


def test_the_readme_lists_every_example():
    readme = (FOLDER / "README.md").read_text()
    assert not [path for path in FOLDER.glob("[a-z]*") if f"`{path.name}" not in readme]


@pytest.fixture(scope="module")
def training():
    return SimpleNamespace(**runpy.run_path(FOLDER / "train_nsa.py"))


def facts_in(document, training):
    facts = [token - training.FIRST_FACT for token in document if token >= training.FIRST_FACT]
    return dict(divmod(fact, training.KEYS) for fact in facts)


@pytest.mark.parametrize(("progress", "distinct"), [(0, 2), (0.25, 11), (0.5, 64), (1, 64)])
def test_a_lessons_answers_stand_in_its_documents(training, progress, distinct):
    tokens, answers = training.lesson(progress, 4, torch.Generator().manual_seed(0))
    for document, expected in zip(tokens.tolist(), answers.tolist(), strict=True):
        facts = facts_in(document, training)
        assert len(facts) == distinct
        assert [facts[key] for key in document[training.DOCUMENT :]] == expected


def test_recall_is_the_share_of_hops_that_follow_the_facts(training):
    hops = []
    for prompt in training.exam()[0].tolist():
        facts, key = facts_in(prompt, training), prompt[-1]
        hops.append([key := facts[key] for _ in range(training.HOPS)])
    answers = torch.tensor(hops)
    assert training.recall(answers) == 1
    answers[:, -1] = training.FILLER
    assert training.recall(answers) == 1 - 1 / training.HOPS
