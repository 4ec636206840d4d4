"""The state machines and their data. NumPy only, no I/O, and no paper by name."""
