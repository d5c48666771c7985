"""What depends on the kind of GPU: whether we run on it, and whether a graph forks a stream."""

import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from nsa_backend._methods.paths import check_runnable
from nsa_backend._triton import streams
from nsa_kernels.common import gpus

CUDA = torch.device("cuda", 0)


@pytest.fixture
def plug_in(monkeypatch):
    """Makes PyTorch and Triton report a GPU of that architecture."""

    def plug(arch):
        card = SimpleNamespace(gcnArchName=f"{arch}:xnack-", multi_processor_count=8)
        if arch.startswith("sm"):
            card.major, card.minor = divmod(int(arch[2:]), 10)
        monkeypatch.setattr(torch.version, "hip", "7.0" if arch.startswith("gfx") else None)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
        monkeypatch.setattr(gpus, "triton", mock.MagicMock())
        monkeypatch.setattr(gpus, "_find", gpus._find.__wrapped__)

    return plug


@pytest.mark.parametrize("arch", ["gfx1100", "gfx1201", "gfx1250", "gfx90a", "gfx908", "sm75"])
def test_an_unsupported_gpu_is_refused_by_name(plug_in, arch):
    plug_in(arch)
    with pytest.raises(ValueError, match=f"does not support {arch}"):
        check_runnable(torch.bfloat16, torch.bfloat16, CUDA)


@pytest.mark.parametrize("arch", ["sm80", "sm100"])
def test_an_untested_nvidia_gpu_is_named(plug_in, arch):
    plug_in(arch)
    with pytest.warns(UserWarning, match=f"not been tested on {arch}"):
        assert gpus.gpu_of(CUDA).arch == arch


@pytest.mark.parametrize("arch", gpus.KNOWN_GPUS)
def test_a_supported_gpu_passes_in_silence(plug_in, arch):
    plug_in(arch)
    with warnings.catch_warnings(action="error"):
        assert gpus.gpu_of(CUDA).arch == arch


@pytest.mark.parametrize("arch", gpus.KNOWN_GPUS)
def test_a_graph_forks_no_stream_on_amd(arch, monkeypatch):
    cuda, side = mock.MagicMock(), mock.Mock()
    cuda.is_current_stream_capturing.return_value = True
    monkeypatch.setattr(streams, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(streams, "_side_stream", lambda device, nth: side)
    with gpus.overriding(gpu=gpus.KNOWN_GPUS[arch]), streams.fork(CUDA) as second, second:
        pass
    assert side.wait_stream.called == cuda.stream.called == (arch == "sm90")
