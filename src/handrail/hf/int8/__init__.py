"""8-bit weights for a GPU. The inputs are not rounded, so no step waits for the host, and a CUDA graph can hold it."""
