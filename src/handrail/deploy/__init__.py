"""Ways to put a model on a host."""
