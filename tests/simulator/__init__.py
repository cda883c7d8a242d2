"""A machine with simulated GPUs: see docs/simulator.md."""
