"""The service in a worker process, for a bundle whose host has libraries that are too old for its model.

Only the calls of `Service` cross between the processes. The handler, a user's subclass, the protocols and the routes
stay in the host, and send the same requests and get the same `RequestOutput`s as without a worker.
"""
