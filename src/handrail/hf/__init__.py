"""Builds the models of transformers and peft, from tensors that have been checked already."""
