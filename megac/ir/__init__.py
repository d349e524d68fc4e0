"""Plain frozen data: the op graph, the schedule and GPU targets."""
