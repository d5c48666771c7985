#!/usr/bin/env bash
# Which budget can this model afford? Compares sparse decode with exact attention, on retrieval
# questions and on your own text. Needs nsa-rocm[tools]; see docs/accuracy.md.
#   eval.sh MODEL TEXT_FILE [options of nsa-rocm eval] [-- options of vllm serve]
set -euo pipefail
model=${1:?give a model} text=${2:?give a text file, of 18,000 tokens or more}

nsa-rocm eval "$model" --text "$text" --lengths 16384 --budgets 1024 2048 4096 "${@:3}"
