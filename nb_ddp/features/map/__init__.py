"""`nb_ddp.map`: a function on many items, where a free rank takes the next."""

from nb_ddp.model.features import Feature

FEATURE = Feature(functions=("map",))
