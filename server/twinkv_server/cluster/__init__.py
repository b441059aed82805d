"""Several replicas on Ray Serve, behind one gateway."""
