"""The prefill role: which prompts are computed next, and the leases on their pages."""
