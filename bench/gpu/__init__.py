"""Times the JAX engine's steps on a real GPU, with random weights at published shapes."""
