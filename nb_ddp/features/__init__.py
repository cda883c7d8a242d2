"""Each folder here is one feature. `model/features.py` registers them, and describes a folder."""
