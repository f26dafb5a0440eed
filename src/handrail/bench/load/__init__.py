"""`handrail bench URL`, the load test of a running server. Its steps are in `run.py`."""
