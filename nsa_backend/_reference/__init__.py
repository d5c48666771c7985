"""The PyTorch path: what the kernels compute, for CPU tensors and one request at a time."""

from .cache import write, write_means, write_sketches
from .dense import ExactPlan, SketchPlan
from .trained import GivenPlan, TrainedPlan
