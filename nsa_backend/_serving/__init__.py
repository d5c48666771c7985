"""All that an engine's adapter imports: the settings, `Layer`, shared refusals and metrics."""

from nsa_backend._core.batch import BatchMetadata
from nsa_backend._core.dtypes import FLOAT_DTYPES, FP8_DTYPES, HEAD_DIMS
from nsa_backend._core.latent_cache import PackedLatentCache, check_latent_sizes
from nsa_backend._core.layer_spec import LayerSpec, Limits
from nsa_backend._core.method import Method, trained_with
from nsa_backend._core.summary import BLOCK_SIZE
from nsa_backend._methods.dsa import Dsa
from nsa_backend._methods.exact import EXACT
from nsa_backend._methods.mla import ABSORBED, store_latents
from nsa_backend._methods.nsa import NSA_DEFAULTS
from nsa_backend._methods.paths import check_runnable, compiles_kernels
from nsa_kernels.common.gpus import gpu_of

from .exact_request import EXACT_OPTION, asks_for_exact, forces_exact
from .expansion import Expansion, Heads, warm_up_expansion
from .layer import Layer, PlanCache, make_score_mod, selection_stats
from .metrics import PERIOD, Meter, Metrics
from .model_refusals import check_can_draft, check_model_can_select, lossless_refusal
from .provenance import (
    describe_approximation,
    describe_pages,
    describe_summaries,
    ignored_settings,
    start_up_lines,
)
from .refusals import USE_ANOTHER, check_max_length, refuse_options
from .settings import KEYS, SETTINGS_KEY, SETTINGS_VARIABLE, ServerConfig
