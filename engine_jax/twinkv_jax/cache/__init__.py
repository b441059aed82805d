"""The KV and the checkpoints on the device, and who holds which of their pages."""
