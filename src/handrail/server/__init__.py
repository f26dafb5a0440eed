"""The HTTP door: a process of our own, or routes in the app of a host that loaded handler.py."""
