"""Sequences, the steps made from them, and the runners that compute a step."""
