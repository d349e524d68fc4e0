"""Quantised matrices: their storage, and the rounding that makes them."""
