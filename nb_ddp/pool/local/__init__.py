"""The processes of a pool that are on the ranks' own machine.

    kernel -> reaper -> torchrun agent -> ranks
       ^--------- a Unix socket each -------'

The reaper outlives the kernel just long enough to end everything below it.
"""
