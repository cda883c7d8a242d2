#!/usr/bin/env bash
# Makes .venv with the pinned torch and this checkout. The argument is the extra to install.
set -euo pipefail
cd "$(dirname "$0")/.."
extra=${1:-examples}
python=${PYTHON:-python3}

"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
  { echo "nb_ddp needs Python 3.11 or newer. Name one with PYTHON=..." >&2; exit 1; }
[ -x .venv/bin/pip ] || "$python" -m venv .venv
if ! cmp -s pyproject.toml ".venv/installed-$extra"; then
  echo "Installing torch 2.13.0 and nb_ddp[$extra] into .venv"
  .venv/bin/pip install --quiet --no-compile torch==2.13.0 "uv>=0.11"
  # pip alone would take minutes longer, but only it reads the user's pip settings.
  .venv/bin/uv pip install --quiet --system-certs --python .venv/bin/python torch==2.13.0 \
    --requirement pyproject.toml --extra "$extra" || echo "uv failed, so pip will install the rest."
  .venv/bin/pip install --quiet torch==2.13.0 --editable ".[$extra]"
  PYTHONDONTWRITEBYTECODE= .venv/bin/python -c 'import torch._dynamo, torch.distributed.run'
  cp pyproject.toml ".venv/installed-$extra"
fi
# Python may be told not to keep what it compiles, and each rank would then take seconds longer.
.venv/bin/python -m compileall -q nb_ddp
