#!/usr/bin/env bash
# Builds the simulated GPU machine of docs/contributing/simulator.md, or whatever of it is out of date.
# SIMULATOR_TORCH chooses the release of torch.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PATH:$PWD/.venv/tools/bin
[[ $(uname -sm) == "Linux x86_64" ]] && command -v g++ >/dev/null ||
  { echo "No tests can run on simulated GPUs here: that needs Linux on x86_64, and g++." >&2; exit 3; }

source scripts/simulator_paths.sh
source=$PWD/tests/simulator
torch=$root/site/torch
mkdir -p "$root/lib" "$root/work"
exec 9>"$root/lock" && flock 9

# fetch FOLDER PACKAGE...
fetch() {
  local folder=$root/$1 && shift
  [[ $(cat "$folder.installed" 2>/dev/null) == "$*" ]] && return
  echo "Fetching $* for the GPU simulator"
  rm -rf "$folder"
  # As in setup.sh: uv is faster, and only pip reads the user's pip settings.
  "$python" -m uv pip install --quiet --system-certs --no-deps --target "$folder" "$@" ||
    "$python" -m pip install --quiet --no-deps --no-compile --target "$folder" "$@"
  echo "$*" >"$folder.installed"
}

# build LIBRARY ARGUMENT...: unless the arguments, their files and the headers are as they were.
build() {
  local name=$1 files=("$source"/*.h "$root"/*.installed "$root/work/release.h") stamp argument && shift
  for argument; do [[ $argument == *.cpp ]] && files+=("$argument"); done
  local words=${*//$source/}
  stamp=$({ echo "${words//$root/}" && cat "${files[@]}"; } | sha256sum)
  [[ -f $root/lib/$name && $(cat "$root/work/$name.built" 2>/dev/null) == "$stamp" ]] && return
  g++ -std=c++20 -shared -fPIC -pthread -I"$source" -I"$root/work" "${headers[@]}" \
    -Wl,-soname,"$name" -Wl,-rpath,'$ORIGIN' -L"$root/lib" -o "$root/work/$name" "$@"
  mv "$root/work/$name" "$root/lib/$name" # a running process keeps the old one
  echo "$stamp" >"$root/work/$name.built"
}

stand_in() { build "$1" -O1 "$root/work/$1.cpp" -Wl,--version-script,"$root/work/$1.map" "${@:2}"; }

fetch site "torch===$release" # or a CPU build of that release would do
stubs=$(cat "$source/stubs.py" "$root/site.installed" | sha256sum)
if [[ $(cat "$root/work/stubs.built" 2>/dev/null) != "$stubs" ]]; then
  "$python" "$source/stubs.py" "$torch" "$root/work"
  echo "$stubs" >"$root/work/stubs.built"
fi

cudart=$(basename "$root"/work/libcudart.so.*.cpp .cpp)
case $cudart in
  *.12) fetch headers nvidia-cuda-runtime-cu12==12.8.90 nvidia-cuda-nvcc-cu12==12.8.93 ;;
  *.13) fetch headers nvidia-cuda-runtime==13.0.96 nvidia-cuda-crt==13.0.88 ;;
  *) echo "torch $release needs $cudart. The simulator has CUDA 12 and 13." >&2 && exit 1 ;;
esac
headers=()
for folder in "$root"/headers/nvidia/*/include; do headers+=(-isystem "$folder"); done

stand_in libcuda.so.1 "$source/driver.cpp"
stand_in "$cudart" "$source/runtime.cpp" "$source/streams.cpp" -l:libcuda.so.1
ln -sf "$cudart" "$root/lib/libcudart.so"
build libsimulated_kernels.so "$source/kernels.cpp" -isystem "$torch/include" -lcudart \
  -L"$torch/lib" -ltorch_cuda -ltorch_cpu -lc10_cuda -lc10 "$(cat "$root/work/abi")" &
kernels=$!
trap wait EXIT
for stub in "$root"/work/*.cpp; do
  name=$(basename "$stub" .cpp)
  case $name in
    libcuda.so.1 | "$cudart") ;;
    libnvidia-ml.so.1) stand_in "$name" "$source/nvml.cpp" ;;
    libnccl.so.2) stand_in "$name" "$source/nccl.cpp" -lcudart -l:libcuda.so.1 ;;
    *) stand_in "$name" -O0 ;;
  esac
done
wait "$kernels"

# Python may be told not to keep what it compiles, and each rank would then take seconds longer.
if [[ ! -f $root/site/compiled ]] && "$python" -c 'import sympy' 2>/dev/null; then
  PYTHONDONTWRITEBYTECODE= scripts/simulated.sh "$python" -c \
    'import torch._dynamo, torch.distributed.fsdp, torch.distributed.run, torch.distributed.checkpoint'
  touch "$root/site/compiled"
fi
