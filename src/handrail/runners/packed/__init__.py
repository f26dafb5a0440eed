"""transformers' own modules over many sequences in one pass, with our KV cache behind the attention interface."""
