"""A loaded model: its device thread, its generations and its metrics."""
