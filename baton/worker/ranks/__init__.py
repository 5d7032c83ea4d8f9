"""A worker of several ranks: starting them, and what the first asks of the others."""
