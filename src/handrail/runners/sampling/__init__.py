"""Sampling of tokens from logits. `sampler` has the rules, which `host` applies in NumPy and `device` in torch."""
