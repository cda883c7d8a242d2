"""Checkpoints of any training run, and `%ddp resume`.

A checkpoint is taken where an iteration of the user's loop begins. To resume, the cell runs again
from its top, skips to that iteration, and gets the saved values into the objects that it has made.

    kernel -> inputs: what the cell read      commands, listing: resume, and what can be resumed
           -> successor: goes on with no kernel
    rank -> rewriting -> loops, frameworks: where the cell is, and the way back there
         -> saver -> store: when the ranks save, and what is on disk
         -> disk: the files that the cell reads and writes
         -> variables -> capture, restoring -> kinds, hooks, memory, passes: the values
"""

from nb_ddp.model.features import Command, Feature

FEATURE = Feature(
    joins_any_run=True,
    has_stored_runs=True,
    command=Command(
        "resume",
        "[ID] [flags]",
        "go on with a run from its last checkpoint",
        ("--background", "--detach", "--force"),
    ),
)
