"""`--auto`: a cell that was written for one device, trained on all ranks.

Every rank runs the whole cell, from the same random state. A loader's batches are whole on every
rank until a backward pass shows that it trains. The next batch is a trial of whether its loss is
the mean of its parts, and later ones are split.
"""

from nb_ddp.model.features import Feature, Flag

FEATURE = Feature(
    Flag(
        "--auto",
        "the cell is written for one device: split its training batches",
        excludes=("--everywhere", "--ranks"),
        not_in_scripts="which a script for plain torchrun does not have: each rank would train "
        "alone. Write that cell with DDP and a DistributedSampler.",
    )
)
