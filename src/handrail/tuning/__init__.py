"""Tunes a model to its owner's data."""
