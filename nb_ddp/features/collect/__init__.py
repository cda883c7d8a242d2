"""`nb_ddp.collect`: all ranks' predictions in the data set's order."""

from nb_ddp.model.features import Feature

FEATURE = Feature(functions=("collect",), is_always_on=True)
