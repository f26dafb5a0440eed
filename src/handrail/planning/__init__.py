"""Decides how to load a model on a machine, and how to divide the memory that is left."""
