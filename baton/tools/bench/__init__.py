"""`baton bench`: load on a server, the router's capacity, and the speed of the KV hand-off."""


class BenchError(ValueError):
    """A measurement cannot be made. The `baton` command prints the message and exits."""
