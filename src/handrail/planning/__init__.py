"""How a model is to be loaded on a machine, and how the memory that is left is divided."""
