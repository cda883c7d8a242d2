"""`Session` is one notebook and its pool. `Run` is one cell, from submit to apply."""
