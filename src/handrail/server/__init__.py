"""The HTTP server: a process of its own, or routes in the app of a host that loaded handler.py."""
