"""Folders on this disk or on the Hub, and the files in them. Nothing here knows what a model is."""
