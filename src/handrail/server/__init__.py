"""The HTTP door. `routes` can be mounted in any Starlette app; `create_app` is an app of our own around them."""

from handrail.server.app import create_app, routes
from handrail.server.gateway import Gateway

__all__ = ["Gateway", "create_app", "routes"]
