"""Model architectures, and the registry that chooses among them."""
