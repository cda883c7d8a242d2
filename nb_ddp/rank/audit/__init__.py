"""Notes what a cell really does, for the mistakes that raise no error."""
