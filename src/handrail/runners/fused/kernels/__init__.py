"""The kernels. Invariant: a token's result is one fixed sequence of float32 operations on its own inputs.

Tiles, threads and the other tokens of a step decide when a sum is computed, never the order of its terms.
"""
