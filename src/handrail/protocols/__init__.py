"""The protocols that callers speak.

Each protocol's package holds its request models, their conversion to `Request`, the responses that it builds from
`RequestOutput`, and the format of its errors.
"""
