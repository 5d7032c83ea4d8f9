"""Finds a checkpoint's files, and loads its tensors into a model."""
