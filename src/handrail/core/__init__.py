"""The types that every layer shares. Imports no other layer, and neither torch nor transformers."""
