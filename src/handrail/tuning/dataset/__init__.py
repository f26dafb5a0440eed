"""`handrail dataset`, which turns captures into training rows. Its steps are in `build.py`."""
