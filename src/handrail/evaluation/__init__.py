"""Is a model good, and did it get worse? A batch job whose replies are compared with expected ones."""
