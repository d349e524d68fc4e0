"""Search for the fastest schedule, and keep what is found."""
