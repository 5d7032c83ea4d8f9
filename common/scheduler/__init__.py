"""Sequences, and the steps made from them. Plain Python, without tensors or I/O."""
