"""The kernel interface on an NVIDIA GPU."""
