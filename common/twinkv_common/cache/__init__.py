"""Which computed states exist, which are evicted, and which go to disk."""
