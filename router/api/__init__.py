"""The HTTP side: the OpenAI routes, probes and limits."""
