"""A prompt, as the tokens that the model was trained to see: templates, escaping of special tokens, truncation."""
