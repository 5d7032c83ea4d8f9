"""The paged KV cache's accounts: block tables, the prefix cache and its host tier. No tensors."""
