#!/usr/bin/env bash
# Long contexts with the exact model's output: the model drafts with sparse attention, and verifies
# the drafts with exact attention. It drafts only while that is faster.
set -euo pipefail
model=${1:?usage: $0 MODEL [vllm options]}

export NSA_ROCM=${NSA_ROCM:-'{"sparse": "lossless"}'}
exec vllm serve "$model" --attention-backend nsa_rocm --host 127.0.0.1 "${@:2}"
