"""Continuous batching: which sequences run in each step, and in which blocks of the KV cache. It holds no tensors."""
