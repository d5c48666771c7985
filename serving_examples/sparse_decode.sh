#!/usr/bin/env bash
# Long contexts with sparse decode: past 8k, a generated token reads only the tokens that it draws
# by their estimated weights. A larger budget draws more of them.
# It is an approximation, so measure what it does to your model's answers first.
set -euo pipefail
model=${1:?usage: $0 MODEL [vllm options]}

exec vllm serve "$model" --attention-backend nsa_rocm --host 127.0.0.1 \
    --additional-config '{"nsa_rocm": {"sparse": "decode", "budget": 1536, "exact_below": 8192}}' \
    "${@:2}"
