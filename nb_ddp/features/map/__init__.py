"""`nb_ddp.map`: calls a function on many items, with each free rank taking the next one."""

from nb_ddp.model.features import Feature

FEATURE = Feature(functions=("map",))
