"""The systems that are compared. Each has `time(prompts, new_tokens)`, `logits(ids)` and `close()`."""
