"""The core's connection to real workers: finding them, and exchanging messages with them."""
