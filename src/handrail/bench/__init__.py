"""Measurements of speed and memory, for `handrail bench`."""
