"""The kinds of data file. Each reader yields records, and knows nothing of what their columns mean."""
