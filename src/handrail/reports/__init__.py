"""The sections that reports are made of, and how they look on a terminal and as an HTML page."""
