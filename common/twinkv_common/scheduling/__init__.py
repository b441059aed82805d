"""Jobs, and the scheduler that turns them into engine steps."""
