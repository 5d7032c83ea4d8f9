"""Runners compute a step on one kind of device, and own its KV pool."""
