"""In a file of its own, so that a checkpoint can be checked without importing torch."""

SCALE_GROUP = 128
"""Input features that share a scale, in weights that have more than one scale a row. With block
scales, so many outputs share it too."""
