"""The mechanism behind each adapter's table of patches."""

import functools
import logging
import sys
from types import ModuleType

import pytest

from nsa_backend import _patching
from nsa_backend._patching import Engine, Patch

ENGINE = Engine("pytest", tested=("0.35", "0.36"), logger="nsa_rocm.test")


def add_one(original, *arguments):
    return original(*arguments) + 1


@pytest.fixture
def model(monkeypatch):
    class Model:
        def method(self):
            return 0

        @classmethod
        def of_class(cls):
            return 0

    monkeypatch.setitem(sys.modules, "engine", ModuleType("engine"))
    monkeypatch.setattr(_patching, "_installed", {})
    sys.modules["engine"].Model = Model
    return Model


def patches(name):
    return [Patch(f"engine:Model.{name}", f"{__name__}:add_one", "count")]


@pytest.mark.parametrize("name", ["method", "of_class"])
def test_a_patch_is_put_in_place_once(model, name):
    ENGINE.install_patches(2 * patches(name))
    assert getattr(model(), name)() == 1


def test_another_plugin_may_wrap_the_target_before_or_after(model):
    def theirs(method):
        return functools.wraps(method)(lambda self: method(self) + 10)

    model.method = theirs(model.method)
    ENGINE.install_patches(patches("method"))
    model.method = theirs(model.method)
    ENGINE.install_patches(patches("method"))
    assert model().method() == 21


def test_another_plugins_wrapper_does_not_pass_for_ours(model):
    original = model.method
    ENGINE.install_patches(patches("method"))
    model.method = functools.wraps(original)(lambda self: original(self))
    with pytest.raises(RuntimeError, match=r"engine:Model\.method to count.* has replaced it"):
        ENGINE.install_patches(patches("method"))


def test_what_every_object_inherits_does_not_pass_for_a_target(model):
    with pytest.raises(RuntimeError, match=r"engine:Model\.__init__ to count"):
        ENGINE.install_patches(patches("__init__"))


@pytest.mark.parametrize("release", ["0.35.0", "0.35.1+rocm7", "0.36.0rc1", "0.36"])
def test_a_tested_release_is_taken(monkeypatch, release):
    monkeypatch.setattr(_patching, "version", lambda _: release)
    assert ENGINE.require_tested_release() is None


@pytest.mark.parametrize("release", ["0.34.0", "0.37.0.dev1", "0.360.0", "1.35.0"])
def test_an_untested_release_is_refused_unless_allowed(monkeypatch, caplog, release):
    monkeypatch.setattr(_patching, "version", lambda _: release)
    monkeypatch.delenv("NSA_ROCM_ALLOW_UNTESTED", raising=False)
    with pytest.raises(RuntimeError, match=f"pytest {release}.* NSA_ROCM_ALLOW_UNTESTED=1"):
        ENGINE.require_tested_release()
    monkeypatch.setenv("NSA_ROCM_ALLOW_UNTESTED", "1")
    with caplog.at_level(logging.WARNING):
        ENGINE.require_tested_release()
    assert f"not been tested with pytest {release}" in caplog.text
