"""The option by which one request asks a sparse server for exact attention."""

from collections.abc import Mapping

from .settings import ServerConfig

EXACT_OPTION = "nsa_rocm_exact"


def asks_for_exact(options: object) -> bool:
    """Read a request's extra options, which may be None. vLLM passes JSON's true as 1."""
    if not isinstance(options, Mapping):
        return False
    for key in options:
        if key != EXACT_OPTION and str(key).lower().replace("-", "_").startswith("nsa_rocm"):
            raise ValueError(f"{key} is not an option of a request: the only one is {EXACT_OPTION}")
    if (value := options.get(EXACT_OPTION, False)) not in (True, False):
        raise ValueError(f"{EXACT_OPTION} must be true or false, not {value!r}")
    return bool(value)


def forces_exact(options: object, config: ServerConfig) -> bool:
    """Whether a request with these options needs exact attention that the server must force.

    Such a request neither selects nor reuses the cached K/V of requests that did.
    """
    if (asked := asks_for_exact(options)) and config.trained:
        raise ValueError(
            f"{EXACT_OPTION} is for dense checkpoints: this one runs as it was trained"
        )
    return asked and config.approximates
