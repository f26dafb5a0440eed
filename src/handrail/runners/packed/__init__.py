"""The `packed` runner. It runs transformers' own modules on many sequences at once, with Handrail's paged KV cache."""
