"""`twinkv probe`: checks on a model that shift and speculation never leave a wrong state."""
