#!/usr/bin/env bash
# Exact attention on one MI300X. No flag is particular to it: the backend finds the GPU's configs.
# This has not been run on an AMD GPU, so run `nsa-rocm doctor` there first.
set -euo pipefail
model=${1:?usage: $0 MODEL [vllm options]}

exec vllm serve "$model" --attention-backend nsa_rocm --host 127.0.0.1 "${@:2}"
