"""Measures where a rank's time and GPU memory go."""
