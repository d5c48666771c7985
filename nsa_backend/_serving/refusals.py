"""The start-up refusals that vLLM and SGLang share. Each says what to do instead."""

from collections.abc import Mapping

from nsa_backend._core.batch import MAX_CONTEXT

USE_ANOTHER = "choose another --attention-backend"


def check_max_length(tokens: int, flag: str) -> None:
    if tokens > MAX_CONTEXT:
        raise ValueError(
            f"nsa_rocm serves contexts of at most {MAX_CONTEXT} tokens, not {tokens}: lower {flag}"
        )


def refuse_options(options: Mapping[str, object]) -> None:
    """Refuse the options of a model's attention that are not None. The adapter has none of them."""
    if names := [name for name, value in options.items() if value is not None]:
        raise ValueError(
            f"this model's attention uses {', '.join(names)}, which nsa_rocm does not support: "
            f"{USE_ANOTHER}"
        )
