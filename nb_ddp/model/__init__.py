"""The data types that the higher layers share: cells, options, layouts and messages."""
