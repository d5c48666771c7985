#!/usr/bin/env bash
# Runs the task in this folder against a server, with lm-evaluation-harness (pip install
# 'lm-eval[api]'). Run it on an exact server and on a sparse one; see docs/accuracy.md.
#   run.sh MODEL [URL] [options of lm_eval]
set -euo pipefail
model=${1:?give the name that the server knows the model by} url=${2:-http://127.0.0.1:8000}
results=$PWD/lm-eval-results
export HF_UPDATE_DOWNLOAD_COUNTS=0 # the data is local: do not report that it was loaded

cd "$(dirname "$0")" # the task names its data by a relative path
lm_eval run --model local-completions --tasks logbook --include_path . \
    --model_args "model=$model,base_url=$url/v1/completions,num_concurrent=4,tokenizer_backend=none,tokenized_requests=False" \
    --output_path "$results" --log_samples "${@:3}"
