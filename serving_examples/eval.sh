#!/usr/bin/env bash
# Which budget, or share of the context, can this model afford? Compares sparse decode with exact
# attention, on retrieval questions and on your own text. Give the --lengths that you serve.
# Needs nsa-rocm[tools]; see docs/accuracy.md.
#   eval.sh MODEL TEXT_FILE [options of nsa-rocm eval] [-- options of vllm serve]
set -euo pipefail
model=${1:?give a model} text=${2:?give a text file, of 18,000 tokens or more}

nsa-rocm eval "$model" --text "$text" --lengths 16384 "${@:3}"
