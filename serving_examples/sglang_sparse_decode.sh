#!/usr/bin/env bash
# SGLang with sparse decode. Settings go in NSA_ROCM: with '{}' there, attention is exact.
# Sparse decode is an approximation, so measure what it does to your model's answers first.
set -euo pipefail
model=${1:?usage: $0 MODEL [sglang options]}

export NSA_ROCM=${NSA_ROCM:-'{"sparse": "decode", "budget": 1536, "exact_below": 8192}'}
exec sglang serve "$model" --attention-backend nsa_rocm --host 127.0.0.1 --port 8000 "${@:2}"
