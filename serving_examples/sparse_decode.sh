#!/usr/bin/env bash
# Long contexts with sparse decode: past 8k, a generated token reads 1/16 of the context, or 2048
# tokens if those are more.
# It is an approximation, so measure what it does to your model's answers first.
set -euo pipefail
model=${1:?usage: $0 MODEL [vllm options]}

exec vllm serve "$model" --attention-backend nsa_rocm --host 127.0.0.1 \
    --additional-config '{"nsa_rocm": {"sparse": "decode", "budget_share": 0.0625, "exact_below": 8192}}' \
    "${@:2}"
