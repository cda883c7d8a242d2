"""`--profile`: a few steps of every rank, as a table, a picture and a trace file."""

from nb_ddp.model.features import Feature, Flag

FEATURE = Feature(
    Flag(
        "--profile",
        "record a few steps on every rank: a table, a picture and a trace file",
        is_keyword=True,
    )
)
