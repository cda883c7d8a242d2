"""Following optimizers and DDP: stopping at a whole step, repairing replicas, and the checks."""
