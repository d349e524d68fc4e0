"""Passes from the op graph to a schedule: fuse, roll, place, plan memory, derive the waits."""
