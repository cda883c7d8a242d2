#!/usr/bin/env bash
# Sets everything up, then runs the linters, the type checkers and the tests.
set -euo pipefail
cd "$(dirname "$0")/.."
# Both of these mostly wait for downloads.
bash scripts/check_frontend.sh &
frontend=$!
trap wait EXIT
scripts/setup.sh dev
export PATH="$PWD/.venv/bin:$PATH"
ruff check .
ruff format --check .
mypy
wait "$frontend"
pytest --numprocesses 3 --dist loadgroup --no-loadscope-reorder "$@"
