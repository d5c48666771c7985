"""The class that vLLM is pointed to: the backend, imported once vLLM's API has been checked."""

from ._compat import NEEDED
from ._names import VLLM

VLLM.require_tested_release()
VLLM.require_names(NEEDED)

from ._backend import NSARocmBackend  # noqa: E402

__all__ = ["NSARocmBackend"]
