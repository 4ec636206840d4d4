"""Training with JAX, on Flax NNX modules."""
