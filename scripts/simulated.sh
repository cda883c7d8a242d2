#!/usr/bin/env bash
# Runs a command on a simulated GPU machine of its own: see docs/contributing/simulator.md.
set -euo pipefail
(($#)) || { echo "Usage: $0 COMMAND..." >&2; exit 2; }
source "$(dirname "$0")/simulator_paths.sh"
[ -f "$root/lib/libsimulated_kernels.so" ] || {
  echo "The GPU simulator is not built. Run SIMULATOR_TORCH=$release scripts/build_simulator.sh." >&2
  exit 2
}

export PATH=$project/.venv/bin:$PATH
export PYTHONPATH=$root/site${PYTHONPATH:+:$PYTHONPATH}:$project/tests
export LD_LIBRARY_PATH=$root/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
SIMULATED_MACHINE=$(mktemp -d -p /dev/shm simulated-gpus-XXXXXX)
export SIMULATED_MACHINE
export USE_HUB_KERNELS=NO # transformers would fetch kernels that only a real GPU runs
trap 'rm -rf "$SIMULATED_MACHINE"' EXIT
"$@"
