"""The vocabulary of the layers above: cells, options, layouts and messages."""
