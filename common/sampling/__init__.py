"""What changes a sequence's logits before a draw: penalties, biases, grammars and processors."""
