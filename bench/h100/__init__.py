"""`make h100`: the step programs, compiled for an H100 by XLA's own compiler, with no GPU."""
