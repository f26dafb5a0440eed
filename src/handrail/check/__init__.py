"""What `handrail check` finds out about a model."""
