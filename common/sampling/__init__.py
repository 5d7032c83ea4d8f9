"""Logits processing before sampling: penalties, biases, grammars and logits processors."""
