"""The kernel's side of a pool: starting ranks, asking them things, and stopping them.

Reader threads only queue what arrives. The thread that runs the cell does all deciding and drawing.
"""
