#!/usr/bin/env bash
# A folder that flash-linear-attention's NSAForCausalLM saved. It selects as its config says.
# If it was trained with only the query's own block forced, set NSA_ROCM='{"force_current_only": true}'.
set -euo pipefail
folder=${1:?usage: $0 FOLDER [vllm options]}

exec vllm serve "$folder" --attention-backend nsa_rocm --host 127.0.0.1 "${@:2}"
