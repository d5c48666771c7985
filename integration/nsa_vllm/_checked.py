"""The class that vLLM is pointed to: the backend, imported once vLLM's API has been checked."""

from ._compat import check_vllm

check_vllm()

from ._backend import NSARocmBackend  # noqa: E402

__all__ = ["NSARocmBackend"]
