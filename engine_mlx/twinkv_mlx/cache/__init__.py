"""What sequences, lanes and checkpoints hold, and how it leaves the device."""
