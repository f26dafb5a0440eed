"""Runners turn a step's works into tokens. They hold every tensor."""
