"""The processes of a pool that are on the ranks' own machine.

    kernel -> fork server -> reaper -> torchrun agent -> ranks
       ^---------------- a Unix socket each ---------------'

The fork server has imported torch, and serves one pool after another. The reaper outlives the
kernel just long enough to end everything below it.
"""
