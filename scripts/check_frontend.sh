#!/usr/bin/env bash
# Type-checks, lints and format-checks the sidebar and the widget. It uses the Node in .venv.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH="$PWD/.venv/bin:$PATH"

if [[ ! labextension/node_modules/.package-lock.json -nt labextension/package-lock.json ]]; then
    (cd labextension && npm ci --ignore-scripts --prefer-offline --no-audit --no-fund)
fi
PATH="$PWD/labextension/node_modules/.bin:$PATH"
scripts=(labextension/src/* labextension/style/*.js labextension/*.mjs nb_ddp/views/*.js)

tsc --project labextension --noEmit
eslint --config labextension/eslint.config.mjs --max-warnings 0 "${scripts[@]}"
prettier --print-width 100 "${1:---check}" "${scripts[@]}" labextension/style/*.css nb_ddp/views/*.css
