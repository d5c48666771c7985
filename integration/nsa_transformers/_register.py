"""Adds the backend to transformers: its attention, its mask, and the cache of `generate`."""

from functools import partial

from nsa_backend import SparseConfig
from nsa_backend._serving import ServerConfig

from ._patches import NEEDED, PATCHES, TRANSFORMERS


def register(
    sparse: SparseConfig | None = None, exact_layers: int = ServerConfig.exact_layers
) -> None:
    """Make `attn_implementation="nsa_rocm"` available. A later call replaces the settings.

    Args:
        sparse: How to select, or None for exact attention.
        exact_layers: This many first layers stay exact, as windowed and bidirectional ones do.

    Raises:
        RuntimeError: If this transformers is untested, or a patch of it cannot be put in effect.
    """
    if not isinstance(sparse, SparseConfig | None):
        raise TypeError(f"sparse must be a SparseConfig or None, not {type(sparse).__name__}")
    if type(exact_layers) is not int or exact_layers < 0:
        raise ValueError(f"exact_layers must be an integer from 0, not {exact_layers!r}")
    TRANSFORMERS.require_tested_release()
    TRANSFORMERS.require_names(NEEDED)
    TRANSFORMERS.install_patches(PATCHES)

    from transformers.masking_utils import AttentionMaskInterface
    from transformers.modeling_utils import AttentionInterface

    from ._attention import attend
    from ._hooks import NAME
    from ._step import step_of

    AttentionInterface.register(NAME, partial(attend, sparse=sparse, exact_layers=exact_layers))
    AttentionMaskInterface.register(NAME, step_of)
