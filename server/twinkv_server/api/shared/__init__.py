"""Parts of readers and writers that more than one API uses."""
