"""Command lines and their variables, on Click. The commands and a Serve config both use them."""
