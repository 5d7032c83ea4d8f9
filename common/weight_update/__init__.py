"""Live weight updates in a worker: staging them on every rank, and taking them when idle."""
