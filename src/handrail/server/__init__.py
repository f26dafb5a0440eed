"""The HTTP server, which runs as its own process or adds its routes to the app of a host that loaded handler.py."""
