"""Opens a checkpoint: runs the readers and checks of the package `checkpoint` in order.

It lies above `hf` because a family without a description in `models` is checked against an empty transformers model.
"""
