"""The route for images that needs no facts about a family: its own processor, and then its own `generate`."""
