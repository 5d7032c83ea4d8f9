"""The formats of quantized checkpoints.

No module here imports torch, so that a configuration can be refused in an instant, before its
weights are downloaded. Formats need only the methods of the tensors that they are given.
"""
