"""Any transformers causal LM, through its own forward pass and its own cache, one sequence at a time."""
