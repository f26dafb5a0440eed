"""Many rows through one loaded model, in order, for `batch`, `eval` and `EndpointHandler.map`."""
