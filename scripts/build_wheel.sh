#!/usr/bin/env bash
# Builds the one file that installs nb_ddp with its sidebar, offline and with no Node.
# It goes into dist/, or into the folder given.
set -euo pipefail
folder=$(mkdir -p "${1:-$(dirname "$0")/../dist}" && cd "$_" && pwd)
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT

"$python" -m pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir "$scratch" .
wheel=$(basename "$scratch"/*.whl)
"$python" - "$scratch/$wheel" <<'PY'
import sys, zipfile
wheel = zipfile.ZipFile(sys.argv[1])
for name in wheel.namelist():
    if name.endswith("/no_sidebar.txt"):
        sys.exit(f"The sidebar could not be built: {wheel.read(name).decode()}")
PY
mv "$scratch/$wheel" "$folder"
echo "$folder/$wheel"
