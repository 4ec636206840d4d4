"""Trains several clients in one pass of batched kernels."""
