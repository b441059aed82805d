"""Weight files, and the forms in which weights are kept on the device."""
