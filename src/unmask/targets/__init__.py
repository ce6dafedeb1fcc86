"""What answers, and at what access."""
