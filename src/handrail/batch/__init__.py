"""Batch jobs, which answer a file of prompts, write the replies in order, and can be resumed."""
