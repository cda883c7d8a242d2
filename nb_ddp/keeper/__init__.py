"""A process that supervises one run in the background, and what a detached run leaves on disk."""
