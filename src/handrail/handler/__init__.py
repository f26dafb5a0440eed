"""The class `EndpointHandler`, and running a user's subclass of it."""
