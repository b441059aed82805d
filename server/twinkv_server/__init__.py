"""The HTTP server and the command line. Internal: the routes and the flags are the interface."""
