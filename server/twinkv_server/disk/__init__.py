"""The disk tier: states and records that outlive the process, in a format for both engines."""
