"""Images: from what a caller sent to what the text model reads."""
