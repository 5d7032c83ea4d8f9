"""Text and clients: the OpenAI API, tokenizing, pairing and failover. Runs without torch."""
