"""Settings, and what a run keeps on disk."""
