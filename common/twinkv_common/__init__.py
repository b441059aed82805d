"""The cache policy shared by both engines: synchronous, no I/O, standard library only. Internal."""
