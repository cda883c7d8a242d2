"""Compares the ranks' notes, and puts what is wrong into words."""
