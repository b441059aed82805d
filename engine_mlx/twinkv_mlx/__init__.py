"""The MLX engine, for Apple Silicon. Internal."""
