"""Inputs that are not one array in memory. Each meets `covey.core.examples.Inputs`."""
