"""The dashboard: its page, and the figures that are derived for it."""
