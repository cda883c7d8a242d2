"""A machine with simulated GPUs: see docs/contributing/simulator.md."""
