"""The backend's name, and the release of SGLang that it is tested with."""

from nsa_backend._patching import Engine

BACKEND_NAME = "nsa_rocm"
SGLANG = Engine("SGLang", tested=("1.0",), logger="sglang.nsa_rocm")
