#!/usr/bin/env bash
# Speed against context for one request at a time, and throughput for 64 short ones, on each backend.
# With no checkpoint at hand:
#   ./benchmark.sh llama-8b-shape -- --load-format dummy --skip-tokenizer-init
set -euo pipefail
model=${1:?usage: $0 MODEL [options] [-- vllm options]}

exec nsa-rocm throughput "$model" --points 8k,32k,120k:64:1 1k:256:64 "${@:2}"
