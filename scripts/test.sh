#!/usr/bin/env bash
# Sets everything up, then runs the linters, the type checkers and the tests: first on CPU ranks,
# then on four simulated GPUs. Arguments go to both runs of pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
# These three spend much of their time waiting for downloads.
bash scripts/check_frontend.sh &
frontend=$!
scripts/build_simulator.sh &
simulator=$!
trap wait EXIT
scripts/setup.sh dev
export PATH="$PWD/.venv/bin:$PATH"
ruff check .
ruff format --check .
mypy
wait "$frontend"

# Tests wait a good deal, so three workers keep two cores busy.
parallel=(--numprocesses 3 --dist loadgroup --no-loadscope-reorder)
statuses=()
run() { "$@" && statuses+=(0) || statuses+=($?); }

run pytest "${parallel[@]}" "$@"
wait "$simulator" && built=0 || built=$?
case $built in
  0) run scripts/simulated.sh pytest "${parallel[@]}" --gpus 4 "$@" ;;
  3) ;; # it has said why it cannot be built here
  *) exit "$built" ;;
esac
# 5 means that the arguments chose no test, which is fine in one of the runs.
[[ ${statuses[*]} =~ ^(0|0\ [05]|5\ 0)$ ]]
