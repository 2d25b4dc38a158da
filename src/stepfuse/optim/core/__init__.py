"""What every optimizer class shares: groups, keywords, the step, and what a user reads from it."""
