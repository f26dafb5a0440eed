"""The service in a process of its own, for a bundle whose host's libraries are too old for its model.

Only `Service` crosses over. The handler, a user's subclass, the protocols and the routes stay in the host, and send
the same requests and get the same `RequestOutput`s as without a worker.
"""
