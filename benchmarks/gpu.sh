#!/usr/bin/env bash
# The GPU tests, then the benchmark. It runs from the checkout, with the `python` on the PATH.
set -uo pipefail
cd "$(dirname "$0")/.."
status=0
tests=(python -m pytest -q -raP -p no:benchmark --tb=short --show-capture=stdout)
OMP_NUM_THREADS=2 timeout 300 "${tests[@]}" -m "gpu and not alone" -n auto --maxprocesses 8 || status=1
timeout 300 "${tests[@]}" -m "gpu and alone" || status=1
for shape in ${SHAPES-smollm2-135m llama-3.2-1b llama-3.1-8b}; do
  timeout 300 python -m megac bench "benchmarks/shapes/$shape" --random-weights "$@" || status=1
done
exit $status
