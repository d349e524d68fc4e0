#!/usr/bin/env bash
# Tunes the shapes of docs/performance.md's second table, and benchmarks each winner. The records go to a new folder.
set -euo pipefail
cd "$(dirname "$0")/.."
MEGAC_TUNING_DIR=$(mktemp -d)
export MEGAC_TUNING_DIR
for study in smollm2-135m:128 qwen3-0.6b:128 {llama-3.2-1b,llama-3.1-8b,qwen2.5-7b}:{128,2048,16384}; do
  options=("benchmarks/shapes/${study%:*}" --random-weights --context "${study#*:}")
  python -m megac tune "${options[@]}" --minutes "${MINUTES:-2}"
  python -m megac bench "${options[@]}" --brief
done
