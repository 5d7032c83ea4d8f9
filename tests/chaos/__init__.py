"""Streams through 2P2D while workers fail at random: `python -m tests.chaos --help`."""
