"""Check a compiled model against the reference, and time it against the ceiling and the baselines."""
