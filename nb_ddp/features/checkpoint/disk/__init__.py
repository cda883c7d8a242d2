"""Keeps the user's files in step with a checkpoint."""
