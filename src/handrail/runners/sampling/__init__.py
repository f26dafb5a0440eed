"""From logits to tokens: one algorithm in `sampler`, over a `host` back end in NumPy and a `device` one in torch."""
