#!/usr/bin/env bash
# The GPU tests, then the benchmark. It runs from the checkout, with the `python` on the PATH.
set -uo pipefail
cd "$(dirname "$0")/.."
status=0
tests=(python -m pytest -q -raP -p no:benchmark --tb=short --show-capture=stdout)
OMP_NUM_THREADS=1 timeout 400 "${tests[@]}" -m "gpu and not alone" -n auto --maxprocesses 12 || status=1
timeout 400 "${tests[@]}" -m "gpu and alone" || status=1
while read -r shape options; do
  timeout 300 python -m megac bench "benchmarks/shapes/$shape" --random-weights $options "$@" || status=1
done <<'END'
llama-3.2-1b
llama-3.1-8b
smollm2-135m
llama-3.2-1b --batch 8
llama-3.2-1b --context 2048
llama-3.2-1b --context 16384
END
exit $status
