"""A file of prompts in, a file of replies out, in order and resumable."""
