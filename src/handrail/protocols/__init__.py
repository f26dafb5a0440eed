"""Each protocol is one module: its models, their conversion to `Request` and from `RequestOutput`, and its errors."""
