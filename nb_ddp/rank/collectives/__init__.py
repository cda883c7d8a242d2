"""Process groups, and what this rank has issued on them: all that a hang is proven from."""
