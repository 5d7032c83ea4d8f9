"""The KV cache's hand-off from prefill to decode, over Mooncake. Start with `handoff.py`."""
