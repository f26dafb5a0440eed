"""Files of rows, which `batch` and `eval` read."""
