"""The router: the API, tokenizing, routing to prefill and decode workers, and failover."""
