"""The heavy operations in plain XLA, which runs on any device."""
