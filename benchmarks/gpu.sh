#!/usr/bin/env bash
# The GPU tests, then the benchmark. It runs from the checkout, with the `python` on the PATH.
set -uo pipefail
cd "$(dirname "$0")/.."
status=0
tests() {  # interrupted, pytest still prints the failures so far
  local pytest=(python -m pytest -q -raP -p no:benchmark --tb=short --show-capture=stdout "$@")
  OMP_NUM_THREADS=1 timeout -s INT -k 30 1800 "${pytest[@]}" -m "gpu and not alone" -n auto --maxprocesses 12 || status=1
  timeout -s INT -k 30 1200 "${pytest[@]}" -m "gpu and alone" || status=1
}
tests
bench() { timeout 400 python -m megac bench --random-weights "$@" || status=1; }
for shape in benchmarks/shapes/*; do bench "$shape" --brief "$@"; done
for option in --batch=1 --batch=8 --context=2048 --context=16384; do bench benchmarks/shapes/llama-3.2-1b "$option" "$@"; done
for shape in llama-3.2-1b qwen3-8b; do timeout 400 python -m benchmarks.first_token "benchmarks/shapes/$shape" || status=1; done
speculation() { timeout 600 python -m benchmarks.speculation "benchmarks/shapes/$1" "${@:2}" || status=1; }
speculation llama-3.2-1b ngram
for drafter in ngram benchmarks/drafters/* benchmarks/shapes/qwen3-0.6b; do speculation qwen3-8b "$drafter"; done
for shape in llama-3.2-1b llama-3.1-8b; do
  for format in int8 int4; do bench "benchmarks/shapes/$shape" --brief --quantize "$format" "$@"; done
done
for shape in llama-3.2-1b qwen3-8b; do timeout 400 python -m benchmarks.lossless "benchmarks/shapes/$shape" || status=1; done
speculation qwen3-8b benchmarks/drafters/qwen3-8b-dflash lossless
for shape in benchmarks/quantised/*; do bench "$shape" --brief "$@"; done
bench benchmarks/shapes/qwen3-8b --serve "$@"
bench benchmarks/shapes/llama-3.2-1b --serve --requests 10000 "$@"
bench benchmarks/shapes/llama-3.2-1b --serve --quantize none "$@"
for limits in a100 l4; do tests --limits "$limits"; done
timeout 400 python -m tests.gpu.limits a100 bench --random-weights benchmarks/shapes/llama-3.1-8b --brief || status=1
exit $status
