"""Ranks on other machines.

    kernel -> bridge ==== ssh or srun ====> relay -> reaper -> torchrun agent -> ranks
              (one of each for every host)

The relay runs `pool/local/` as the kernel would, and all that it is told or reports passes through
the standard input and output of ssh or srun. The bridge is a process of its own, so that a kernel
that holds the GIL is not mistaken for a cut link.
"""
