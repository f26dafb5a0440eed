"""Gated DeltaNet and short-convolution layers over many sequences in one pass, with their state in slots."""
