"""`--shard`: each rank holds a slice of each weight, of its gradient and of its optimizer state.

A parameter stays the object that it was, and becomes a `Sharded` tensor, which means what the whole
tensor would mean. So any code may use it. During a model's call, FSDP2 gathers the weights and
reduces their gradients, unit by unit.

    cell -> units (FSDP2) -> tensor -> operators -> collectives
         -> saving
"""
