"""Bind weights, own the KV cache, and run a certified schedule on the GPU or the CPU."""
