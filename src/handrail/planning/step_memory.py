"""The memory that a step of `packed` takes on a GPU."""

SLAB_ROWS = 16  # the rows of logits that the sampler widens, scores or sorts at once
LIGHT_SLAB_ROWS = 64  # the rows that it draws from at once, if they need none of that
