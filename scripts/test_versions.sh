#!/usr/bin/env bash
# Runs tests on other releases, one after the other, and ends with a line for each.
#
#   scripts/test_versions.sh                    each minor release of torch, then the next two
#   scripts/test_versions.sh transformers4      the frameworks, on CPU ranks and simulated GPUs
#   scripts/test_versions.sh libraries          the same for YOLO, fastai, DeepSpeed and writers of files
#   scripts/test_versions.sh 2.8.0 -- -k hang   the first tier on simulated GPUs; pytest's arguments
#   scripts/test_versions.sh 2.10.0:3.14        the core tests on CPU ranks, with that Python
#
# The last form needs micromamba. Builds and environments are kept for the next run.
set -euo pipefail
cd "$(dirname "$0")/.."
unset PYTHONDONTWRITEBYTECODE
scripts/setup.sh dev
export PATH=$PWD/.venv/bin:$PATH:$PWD/.venv/tools/bin
scripts/get_tools.sh browser
scripts/get_tools.sh compiler

targets=()
while (($#)) && [[ $1 != -- ]]; do targets+=("$1") && shift; done
(($#)) && shift
options=(-q --numprocesses 3 --dist loadgroup --no-loadscope-reorder "$@")

# The last patch of each minor release, from the lowest that we declare.
releases() {
  local lowest
  lowest=$(sed -n 's/.*"torch>=\([0-9.]*\).*/\1/p' pyproject.toml)
  { echo "$lowest" && pip index versions torch 2>/dev/null | sed -n 's/^Available versions://p'; } |
    tr -s ', ' '\n' | grep -E '^[0-9.]+$' | sort -rV | sed "/^$lowest\$/,\$d" |
    sort -s -t. -u -k1,1n -k2,2n
}

simulated() {
  export SIMULATOR_TORCH=$1
  scripts/build_simulator.sh && scripts/simulated.sh pytest --gpus 4 --quick "${options[@]}"
}

transformers4() {
  local folder=$PWD/.venv/transformers4 status=0
  uv pip install --quiet --system-certs --no-deps --target "$folder" transformers==4.57.6 \
    accelerate==1.12.0 peft==0.18.1 trl==0.26.2 sentence-transformers==5.2.0 datasets==4.5.0 \
    huggingface_hub==0.36.0 tokenizers==0.22.2 || return
  export PYTHONPATH=$folder PYTEST_ADDOPTS="-p no:huggingface_hub"
  local tests=(tests/compat/adapters/test_{accelerate,trainer,more_libraries,with_launcher}.py)
  tests+=(tests/compat/test_{patches,same_values}.py tests/test_kaggle.py)
  tests+=(tests/features/auto/test_{trainers,corpus,shard}.py)
  # That TRL trains a quantized model's adapters in 16 bits, which round more than the test allows.
  local chosen="adapters or every_target or pretrained or lora or earlier_cell or (divided and bert)"
  chosen+=" or language or (frameworks_trainer and (classifier or sft))"
  tests+=(-k "($chosen) and not qlora and not eight_bits")
  pytest "${tests[@]}" "${options[@]}" || status=$?
  scripts/build_simulator.sh && scripts/simulated.sh pytest --gpus 4 "${tests[@]}" "${options[@]}" &&
    return "$status"
}

# Both runs use the simulator's torch, since PyPI's torchvision needs a build for CUDA.
libraries() {
  local folder=$PWD/.venv/libraries/site-packages status=0
  uv pip install --quiet --system-certs --target "$folder" --excludes <(echo torch) \
    torchvision==0.25.0 fastai ultralytics-opencv-headless torchinfo mlflow-skinny sqlalchemy \
    alembic polars soundfile faiss-cpu lightgbm xgboost-cpu deepspeed duckdb optuna pyro-ppl &&
    scripts/build_simulator.sh || return
  local run=(scripts/simulated.sh pytest tests/features/auto/test_libraries.py "${options[@]}")
  run+=(tests/features/checkpoint/test_library_loops.py)
  PYTHONPATH=$folder CUDA_VISIBLE_DEVICES= "${run[@]}" || status=$?
  run+=(tests/compat/adapters/test_deepspeed.py tests/features/checkpoint/test_frameworks.py)
  PYTHONPATH=$folder "${run[@]}" --gpus 2 && return "$status"
}

# It takes conda-forge's CPU build of torch, or PyPI's much bigger one where there is none.
on_cpus() {
  local torch=${1%:*} python=${1#*:}
  local env=${TMPDIR:-/tmp}/nb_ddp-torch$torch-python$python
  local create=(micromamba create -qy -p "$env" -c conda-forge "python=$python" pip)
  [[ -x $env/bin/python ]] || "${create[@]}" "pytorch-cpu=$torch" numpy || "${create[@]}" || return
  # Only the dependencies: the tests import this checkout.
  "$env/bin/python" - <<'PY' | "$env/bin/python" -m pip install -q --no-compile "torch==$torch" -r /dev/stdin || return
import tomllib
print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")
print(*"datasets ipykernel matplotlib nbclient pandas papermill".split(), sep="\n")
print(*"pytest pytest-timeout pytest-xdist ruff scikit-learn tqdm wandb".split(), sep="\n")
PY
  printf '#!%s\nfrom nb_ddp.cli import main\nraise SystemExit(main())\n' "$env/bin/python" |
    install /dev/stdin "$env/bin/nb-ddp"
  PATH=$env/bin:$PATH PYTHONPATH=$PWD "$env/bin/python" -m pytest \
    --ignore=tests/{compat/adapters,gpu,pool/remote,simulator,test_hosted.py,test_install.py,views/browser} \
    -k 'not colab and not ipykernel6 and not pretrained' "${options[@]}"
}

if ((${#targets[@]} == 0)); then
  targets=($(releases))
  ((${#targets[@]})) || { echo "The registry has listed no release of torch." >&2 && exit 1; }
  targets+=(transformers4 libraries)
fi
results=()
for target in "${targets[@]}"; do
  echo "=== $target"
  case $target in
    transformers4 | libraries) run=$target ;;
    *:*) run=on_cpus ;;
    *) run=simulated ;;
  esac
  ("$run" "$target") && results+=("$target passed") || results+=("$target FAILED")
done
printf '%s\n' "${results[@]}"
[[ ${results[*]} != *FAILED* ]]
