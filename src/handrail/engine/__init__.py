"""Continuous batching: who runs in each step, and in which blocks of the KV cache. No tensors."""
