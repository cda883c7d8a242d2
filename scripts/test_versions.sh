#!/usr/bin/env bash
# Runs the core tests on other releases of torch and Python, one after the other.
#
#   scripts/test_versions.sh                       the three oldest, and two newer ones
#   scripts/test_versions.sh 2.10.0:3.14 -- -k hang torch:python pairs, then pytest's arguments
#
# Needs micromamba. It takes conda-forge's CPU build of torch, or PyPI's much bigger one where
# there is none. The environments are kept for the next run.
set -euo pipefail
cd "$(dirname "$0")/.."

pairs=()
while (($#)) && [[ $1 != -- ]]; do pairs+=("$1") && shift; done
(($#)) && shift
((${#pairs[@]})) || pairs=(2.6.0:3.11 2.7.1:3.11 2.8.0:3.11 2.14.1:3.13 2.16.0:3.15)

failed=()
for pair in "${pairs[@]}"; do
  [[ $pair == ?*:?* ]] || { echo "'$pair' is not torch:python, as in 2.10.0:3.14" >&2; exit 2; }
  torch=${pair%:*} python=${pair#*:}
  env=${TMPDIR:-/tmp}/nb_ddp-torch$torch-python$python
  create=(micromamba create -qy -p "$env" -c conda-forge "python=$python" pip)
  [[ -x $env/bin/python ]] || "${create[@]}" "pytorch-cpu=$torch" numpy || "${create[@]}"
  # Only the dependencies: the tests import this checkout.
  "$env/bin/python" - <<'PY' | "$env/bin/python" -m pip install -q --no-compile "torch==$torch" -r /dev/stdin
import tomllib
print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")
print(*"datasets ipykernel matplotlib nbclient pandas papermill".split(), sep="\n")
print(*"pytest pytest-timeout ruff scikit-learn tqdm wandb".split(), sep="\n")
PY
  printf '#!%s\nfrom nb_ddp.cli import main\nraise SystemExit(main())\n' "$env/bin/python" |
    install /dev/stdin "$env/bin/nb-ddp"
  "$env/bin/python" -c 'import sys, torch; print("torch", torch.__version__, "on", sys.version)'
  PATH=$env/bin:$PATH PYTHONPATH=$PWD nice "$env/bin/python" -m pytest -q \
    --ignore=tests/{compat/adapters,gpu,pool/remote,simulator,test_hosted.py,test_install.py,views/browser} \
    -k 'not colab and not ipykernel6' "$@" || failed+=("$pair")
done
((${#failed[@]} == 0)) || { echo "Failed on ${failed[*]}" >&2; exit 1; }
