#!/usr/bin/env bash
# Two GPUs, with the KV cache in fp8, which holds twice as many tokens as a 16-bit one.
set -euo pipefail
model=${1:?usage: $0 MODEL [vllm options]}

exec vllm serve "$model" --attention-backend nsa_rocm --host 127.0.0.1 \
    --tensor-parallel-size 2 --kv-cache-dtype fp8 "${@:2}"
