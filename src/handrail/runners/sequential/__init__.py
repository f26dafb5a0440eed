"""The `sequential` runner. It runs any transformers causal LM with the model's own cache, one sequence at a time."""
