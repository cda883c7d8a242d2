"""Plumbing that knows nothing of torch or Jupyter."""
