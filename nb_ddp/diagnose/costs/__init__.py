"""Says where the time and the GPU memory of a cell went, and what would help."""
