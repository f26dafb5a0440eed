"""Grammars, compiled by llguidance into the constraints that the samplers apply."""
