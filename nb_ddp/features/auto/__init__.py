"""`--auto`: a cell that was written for one device, trained on all ranks.

Every rank runs the whole cell, on whole batches and from the same random state. Only a model's call
is split: each rank computes its rows, and the results are joined. So the loss, the metrics and
every branch have one device's values, on every rank.

    rank -> splitting -> calls -> trial (operators, effects): may this call be split?
                      |        -> joining, functions, whole_batch: split it
                      -> gradients, loading, sharding/
         -> files, one_device: one writer, one clock and no process group
"""

from nb_ddp.model.features import Feature, Flag

FEATURE = Feature(
    Flag(
        "--auto",
        "the cell is written for one device: split its models' work",
        excludes=("--everywhere", "--ranks"),
        not_in_scripts="which a script for plain torchrun does not have: each rank would train "
        "alone. Write that cell with DDP and a DistributedSampler.",
    ),
    switches=(
        Flag("--shard", "with --auto: divide the weights, gradients and optimizer state too"),
    ),
)
