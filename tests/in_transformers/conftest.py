import pytest
import torch

import nsa_transformers


@pytest.fixture(autouse=True)
def exact_and_without_gradients(monkeypatch):
    monkeypatch.setenv("NSA_ROCM_INTERPRET", "0")
    nsa_transformers.register()
    with torch.no_grad():
        yield
