"""The JAX engine, for CUDA and the CPU. Internal."""
