"""`check --data`: compares the prompts that training saw with those that callers get.

- `trainers` reads how the trainer formatted its rows, and `rows` rebuilds each row's token ids from that.
- `comparison` encodes each question as a caller would send it, and finds the settings that make the two equal.
- `findings` puts the result into words, `suggestions` looks at the replies, and `loss` scores them with the weights.
- `run` takes these steps in order.
"""
