"""`twinkv compare`: the same conversations on two engines."""
