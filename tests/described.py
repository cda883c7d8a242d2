"""A machine as its files describe it: sysfs, /dev, a build of torch, HIP's library and amdsmi."""

import importlib.util
import shutil
import sys
import textwrap
from pathlib import Path

GIB = 1 << 30


def write(path, content=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(content))


def install_torch(monkeypatch, folder, cuda=None, hip=None, xpu=None, kernels="gfx942 gfx1100"):
    """Just as much of one as is read before any rank starts."""
    version = f"__version__ = '2.9.0'\n{cuda=}\n{hip=}\n{xpu=}\n"
    write(folder / "torch/version.py", version)
    write(folder / "torch/__init__.py", f"class _C: _cuda_getArchFlags = lambda: {kernels!r}")
    spec = importlib.util.spec_from_file_location("torch", folder / "torch/__init__.py")
    monkeypatch.setitem(sys.modules, "torch", importlib.util.module_from_spec(spec))
    monkeypatch.syspath_prepend(folder)


class Described:
    def __init__(self, monkeypatch, root):
        self.root = root
        self._monkeypatch = monkeypatch
        self._amd_gpus = []
        monkeypatch.setenv("DESCRIBED_GPUS", str(root / "gpus"))

    def torch(self, **build):
        install_torch(self._monkeypatch, self.root / "site", **build)

    def rocm_torch(self, library, **build):
        self.torch(hip="6.4.43482-0f2d60242", **build)
        (self.root / "site/torch/lib").mkdir()
        shutil.copy(library, self.root / "site/torch/lib/libamdhip64.so")

    def device(self, identity, kind, driver="", node="", address="0000:41:00.0", **files):
        """`identity` and `kind` are as `lspci -n` prints them. Returns the device's folder."""
        folder = self.root / "sys/bus/pci/devices" / address
        vendor, model = identity.split(":")
        files |= {"vendor": f"0x{vendor}", "device": f"0x{model}", "class": f"0x{kind}00"}
        for name, content in files.items():
            write(folder / name, f"{content}\n")
        (folder / "config").write_bytes(bytes(64))
        if driver:
            (self.root / "sys/bus/pci/drivers" / driver).mkdir(parents=True, exist_ok=True)
            (folder / "driver").symlink_to(Path("../../drivers", driver))
        if node:
            write(self.root / "dev" / node)
        return folder

    def amd_gpu(self, identity="1002:74a1", gfx="gfx942", serial=None, used=0, integrated=False):
        """An Instinct MI300X, by default. HIP counts them in the order of these calls."""
        number = len(self._amd_gpus)
        address, serial = f"0000:{0x80 - number:02x}:00.0", serial or f"{number + 1:x}" * 16
        self._amd_gpus.append(f"{address} {serial} {gfx} {int(integrated)}\n")
        write(self.root / "gpus", "".join(self._amd_gpus))
        figures = {"mem_info_vram_total": 192 * GIB, "mem_info_vram_used": used}
        kind = "1200" if gfx == "gfx942" else "0300"
        return self.device(identity, kind, "amdgpu", "kfd", address, gpu_busy_percent=7, **figures)

    def amdsmi(self, holders):
        """`holders` has each card's address, in amdsmi's order, with its bytes by process id."""
        source = f"""
            class AmdSmiException(Exception): pass
            def amdsmi_init(): pass
            def amdsmi_get_processor_handles(): return {list(holders)}
            def amdsmi_get_gpu_device_bdf(handle): return handle
            def amdsmi_get_gpu_asic_info(handle): raise AmdSmiException
            def amdsmi_get_gpu_process_list(handle):
                sizes = {holders}[handle].items()
                return [dict(pid=pid, memory_usage=dict(vram_mem=size)) for pid, size in sizes]
        """
        write(self.root / "site/amdsmi.py", source)
        importlib.invalidate_caches()
