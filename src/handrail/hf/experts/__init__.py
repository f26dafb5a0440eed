"""Rounds a mixture's stacked experts, and runs experts that are rounded or have an adapter."""
