"""Far more requests than a cluster can serve. Run with `python -m tests.overload`."""
