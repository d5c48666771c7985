"""The Triton path: plans that launch the kernels, and the tuning table that configures them."""

from .cache import write, write_means, write_sketches
from .plans import ExactPlan, GivenPlan, SketchPlan, TrainedPlan
