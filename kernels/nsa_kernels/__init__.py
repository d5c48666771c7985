"""Triton kernels and their launchers: tensors in, tensors out.

This package is private to nsa-rocm and checks no input. Programs use `nsa_backend`.
"""

import os
import sys

# Triton decides between compiling and interpreting when it is imported.
if os.environ.get("NSA_ROCM_INTERPRET") == "1" and "triton" not in sys.modules:
    os.environ["TRITON_INTERPRET"] = "1"
