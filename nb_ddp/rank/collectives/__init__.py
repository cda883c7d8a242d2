"""Process groups, and the record of what this rank has issued on them, which proves a hang."""
