"""A worker's process: its ranks, its ports and its engine."""
