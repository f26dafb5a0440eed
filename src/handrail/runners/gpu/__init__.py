"""What `packed` and `sequential` share. Both run a transformers model, on a GPU or on the CPU."""
