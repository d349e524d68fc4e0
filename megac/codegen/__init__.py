"""From a certified schedule to CUDA source, and from that to a cubin."""
