"""Gives each rank its own random noise, while the draws that must agree stay equal on all ranks.

purposes.py says what a draw is for, streams.py has a generator for each purpose, and peers.py knows
which ranks compute on the same data.
"""
