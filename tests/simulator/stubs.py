"""Writes a stub for every function of NVIDIA's that torch refers to: `stubs.py TORCH FOLDER`.

Each library gets `NAME.cpp` and `NAME.map` in the folder. A stub raises an error with its own
name, and is weak, so that a real stand-in takes its place.
"""

import re
import subprocess
import sys
from pathlib import Path

# The first prefix that fits says where a function belongs.
LIBRARIES = {
    "cublasLt": "libcublasLt.so.13",
    "cublas": "libcublas.so.13",
    "cudnn": "libcudnn.so.9",
    "cufft": "libcufft.so.12",
    "cuFile": "libcufile.so.0",
    "cupti": "libcupti.so.13",
    "curand": "libcurand.so.10",
    "cusolver": "libcusolver.so.12",
    "cusparseLt": "libcusparseLt.so.0",
    "cusparse": "libcusparse.so.12",
    "_*cuda": "libcudart.so.13",
    "cu[A-Z]": "libcuda.so.1",
    "nccl": "libnccl.so.2",
    "nvml": "libnvidia-ml.so.1",
    "nvrtc": "libnvrtc.so.13",
    "nvshmem": "libnvshmem_host.so.3",
}
# torch asks for these as it loads, or to choose between kernels.
ANSWERS = {"cudnnGetVersion": 92400, "cudnnGetCudartVersion": 13000}


def wanted(torch):
    command = ["nm", "--dynamic", "--undefined-only", "--portability", *torch.glob("lib/*.so")]
    linked = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    looked_up = (torch / "include/c10/cuda/driver_api.h").read_text()
    return {*re.findall(r"^(\w+)\S* U", linked, re.M), *re.findall(r" _\((\w+)", looked_up)}


def stub(name):
    answer = 0 if name.startswith("cupti") else ANSWERS.get(name)  # it records no kernel
    body = f'unsupported("{name}");' if answer is None else f"return {answer};"
    return f'extern "C" __attribute__((weak)) long {name}() {{ {body} }}\n'


def main(torch, folder):
    left = wanted(torch)
    for prefix, library in LIBRARIES.items():
        names = sorted(name for name in left if re.match(prefix, name))
        left -= set(names)
        version = "NVSHMEM" if prefix == "nvshmem" else library.replace("-", "_")
        source = '#include "unsupported.h"\n' + "".join(map(stub, names))
        (folder / f"{library}.cpp").write_text(source)
        (folder / f"{library}.map").write_text(f"{version} {{ global: *; }};\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
