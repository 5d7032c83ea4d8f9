"""The KV hand-off: its two state machines and the Mooncake adapter."""
