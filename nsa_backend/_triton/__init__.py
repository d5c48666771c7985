"""The Triton path: plans that launch the kernels, and the tuning table that configures them."""

from .cache import write, write_means, write_sketches
from .indexer import select_tokens, write_index_keys, write_packed_latents
from .latent_plans import DsaPlan, MlaPlan
from .plans import ExactPlan, GivenPlan, SketchPlan, TrainedPlan
