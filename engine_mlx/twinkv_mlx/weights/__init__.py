"""From weight files to the modules that the layers are built of."""
