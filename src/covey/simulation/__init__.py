"""Runs a plan under a virtual clock. Engines make a run faster, and never change its result."""
