"""Prefill policy: queue order, claims, and leases on finished pages."""
