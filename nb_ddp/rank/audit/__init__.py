"""Records what a cell really does, to find the mistakes that raise no error."""
