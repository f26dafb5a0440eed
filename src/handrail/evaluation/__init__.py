"""`handrail eval`, which runs a batch job for each model and compares the replies with the expected ones."""
