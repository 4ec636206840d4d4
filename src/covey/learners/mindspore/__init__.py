"""Training with MindSpore."""
