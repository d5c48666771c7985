"""The PyTorch path: what the kernels compute, for CPU tensors and one request at a time."""

from .cache import write, write_means, write_sketches
from .dense import ExactPlan, SketchPlan
from .latent import DsaPlan, MlaPlan, select_tokens, write_index_keys, write_packed_latents
from .trained import GivenPlan, TrainedPlan
