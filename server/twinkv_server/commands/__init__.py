"""The `twinkv` command: one module or folder for each subcommand."""
