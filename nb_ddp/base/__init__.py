"""Low-level helpers that do not depend on torch or Jupyter."""
