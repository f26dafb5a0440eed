"""Turns a prompt into the tokens that the model was trained on: templates, escaping of special tokens, truncation."""
