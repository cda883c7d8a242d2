"""Everything that depends on the accelerator's vendor. Importing this loads no driver or torch.

`base.Vendor` is the interface, which `nvidia` and `amd` implement. `pci` finds accelerators that
have no working driver, or whose vendor is not supported. `runtime` calls torch's GPU functions, and
`nccl` has the settings of torch's `nccl` backend.
"""

from nb_ddp.compat.accelerators import nccl, pci
from nb_ddp.compat.accelerators.amd import Amd
from nb_ddp.compat.accelerators.base import Gpu, Inventory, TorchBuild, Vendor
from nb_ddp.compat.accelerators.nvidia import Nvidia

VENDORS: dict[str, Vendor] = {each.name: each for each in (Nvidia(), Amd())}
VISIBILITY_VARIABLES = frozenset(name for each in VENDORS.values() for name in each.variables)
PREFIXES = ("CUDA_", "HIP_", "ROCR_", "HSA_", *nccl.PREFIXES)
"""The prefixes of the environment variables that belong in a bug report."""
NO_GPUS = {each.masks[0]: "" for each in VENDORS.values()}
"""The environment of a process that is to see no GPU."""


def of_build(build: TorchBuild | None) -> Vendor | None:
    """The vendor whose GPUs this torch can use."""
    return next((each for each in VENDORS.values() if build and each.toolkit_of(build)), None)


def mask_variable(build: TorchBuild | None) -> str:
    """The environment variable that selects the GPUs for this build of torch.

    AMD's runtime also reads NVIDIA's variable, if its own is unset.
    """
    return (of_build(build) or VENDORS[Nvidia.name]).masks[0]


def vendor_of(it: Gpu | Inventory) -> Vendor:
    return VENDORS[it.vendor]


def inventory(build: TorchBuild | None) -> Inventory:
    """The GPUs that this torch is built for or, if there are none, those that it cannot use."""
    own, devices = of_build(build), pci.accelerators()
    for vendor in sorted(VENDORS.values(), key=lambda each: each is not own):
        found = vendor.inventory([each for each in devices if each.vendor == vendor.name], build)
        if found.has_hardware:
            return found
    others = tuple(each.name for each in devices if each.vendor not in VENDORS)
    return Inventory(unsupported=others)


def error_pattern(kind: str) -> str:
    """A regular expression that matches any vendor's message for that kind of error."""
    return "|".join(each.errors[kind] for each in VENDORS.values())
