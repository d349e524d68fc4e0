"""Sequences in, tokens out: add a sequence, step, cancel. Nothing here knows transformers."""
