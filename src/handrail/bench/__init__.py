"""Measures a model on this machine, for `handrail bench` and the comparisons in benchmarks/."""
